"""What the headers of a trace say: which column is the time, its unit, and the token counts."""

import re
from typing import Literal

from stagestorm.plan.files.headers import fold, words

TimeUnit = Literal["s", "ms", "us", "ns"]

_UNITS: dict[TimeUnit, str] = {
    "ms": r"ms|msecs?|millis?|milliseconds?",
    "us": r"[uμ]s|usecs?|micros?|microseconds?",
    "ns": r"ns|nsecs?|nanos?|nanoseconds?",
    "s": r"s|secs?|seconds?",
}
_TIME_WORDS = {"time", "times", "date", "ts", "epoch", "unix", "arrival", "arrivals", "offset"}
_TIME_NAMES = re.compile(
    r"(t|ts|time|start|started|sent|created|received|arrived|when|arrival|offset|datetime"
    r"|(start|end|event|arrival|unix|log)time|time(generated|unix|local)|(crea|star)tedat)"
    rf"({'|'.join(_UNITS.values())})?|.*timestamp.*|seconds|milliseconds"
)
# These times are lengths. Read as moments, they would give a trace that looks fine and is wrong.
_LENGTHS = re.compile(
    r"response|latency|duration|processing|service|queue|wait|think|taken|total|exec|inter|delta"
    r"|gap|timeto|timeper|zone|between|cpu|inference|prefill|decode|generation|tz|utcoffset"
)
_ROLES = {
    "input_tokens": r"input|in|prompt|context|request|prefill",
    "output_tokens": r"output|out|completion|generated|response|decode",
}
_LAYOUTS: dict[str, tuple[set[str], TimeUnit]] = {
    "Mooncake": ({"timestamp", "inputlength", "outputlength"}, "ms"),
    "BurstGPT": ({"timestamp", "requesttokens", "responsetokens"}, "s"),
}


def is_time(header: str) -> bool:
    parts, folded = words(header), fold(header)
    if not parts or (_LENGTHS.search(folded) and "timestamp" not in folded):
        return False
    return bool(
        _TIME_WORDS.intersection(parts) or parts[-1] == "at" or _TIME_NAMES.fullmatch(folded)
    )


def unit_in(header: str) -> TimeUnit | None:
    """The unit that ends a header, as in `offset_ms` and `Time (s)`."""
    last = "".join(words(header)[-1:])
    return next((unit for unit, names in _UNITS.items() if re.fullmatch(names, last)), None)


def layout_of(headers: list[str], time_header: str) -> tuple[str, TimeUnit] | None:
    """The public trace that has these columns, and the unit of its times."""
    folded = set(map(fold, headers))
    for name, (columns, unit) in _LAYOUTS.items():
        if columns <= folded and fold(time_header) in columns:
            return name, unit
    return None


def token_role(header: str) -> str | None:
    for role, names in _ROLES.items():
        pattern = rf"(n|num|usage)?(({names})(tokens?(count)?|len|length)|tokens({names}))"
        if re.fullmatch(pattern, fold(header)):
            return role
    return None


def counts_tokens(header: str) -> bool:
    """`tokens_per_s` is a rate, and a lone `token` is a credential."""
    is_count = re.fullmatch(r".*(tokens|tokencount)", fold(header)) and "per" not in words(header)
    return bool(is_count or token_role(header))


def counts_requests(header: str) -> bool:
    """Such a column means that a row is a total, and not one request."""
    pattern = r"(n|num|total)?(requests|hits)(s|persec(ond)?|count)?|(request)?count|[rq]ps"
    return bool(re.fullmatch(pattern, fold(header)))
