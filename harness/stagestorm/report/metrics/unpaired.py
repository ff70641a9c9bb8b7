"""A request's row and what its actor reports arrive apart, and one may never come."""

from itertools import islice
from typing import Any

_MOST = 100_000


def trim(by_request: dict[int, Any]) -> None:
    """The oldest go first: by now their other half will never come."""
    if len(by_request) > _MOST:
        for request in [*islice(by_request, len(by_request) - _MOST // 2)]:
            del by_request[request]
