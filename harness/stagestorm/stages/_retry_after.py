"""Reads how long a dependency asked to be left alone."""

import time
from contextlib import suppress
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz


def seconds_to_wait(retry_after: object) -> float:
    """Seconds from a duration or a Retry-After header; 0 if it is absent, past or malformed."""
    if isinstance(retry_after, timedelta):
        retry_after = retry_after.total_seconds()
    if not isinstance(retry_after, int | float | str):
        return 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after) if isinstance(retry_after, str) else None
        seconds = mktime_tz(date) - time.time() if date else float(retry_after)
        if seconds > 0:  # Not so for NaN.
            return seconds
    return 0.0
