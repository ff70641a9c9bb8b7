"""Recognises a trace's time column, and turns it into seconds from the earliest request.

pyarrow reads plain numbers and ISO dates. Any other date is cut into its day, its clock and its
zone, which `strptime` and `zoneinfo` read by explicit formats. pandas and dateutil do not get the
whole date, because they read `GMT+1` as an hour west, and `32-Mar-24` as a day of 2032.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from email.utils import parsedate_to_datetime
from functools import cache, lru_cache
from typing import Literal
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pyarrow as pa
from dateutil.parser import parserinfo

from stagestorm.errors import SetupError
from stagestorm.plan.files.table import Notation, fold, words
from stagestorm.plan.files.text import Remarks, quote
from stagestorm.record.tables import Floats, Ints
from stagestorm.units import parse_duration_s

TimeUnit = Literal["s", "ms", "us", "ns"]
DateOrder = Literal["dmy", "mdy"]

_UNIT_SPELLINGS: dict[TimeUnit, str] = {
    "ms": r"ms|msecs?|millis?|milliseconds?",
    "us": r"[uμ]s|usecs?|micros?|microseconds?",
    "ns": r"ns|nsecs?|nanos?|nanoseconds?",
    "s": r"s|secs?|seconds?",
}
_TIME_WORDS = {"time", "times", "date", "ts", "epoch", "unix", "arrival", "arrivals", "offset"}
_TIME_NAMES = re.compile(
    r"(t|ts|time|start|started|sent|created|received|arrived|when|arrival|offset|datetime"
    r"|(start|end|event|arrival|unix|log)time|time(generated|unix|local)|(crea|star)tedat)"
    rf"({'|'.join(_UNIT_SPELLINGS.values())})?|.*timestamp.*|seconds|milliseconds"
)
# Such columns hold durations. Read as arrival times, they would give a plausible but wrong trace.
_DURATION_WORDS = re.compile(
    r"response|latency|duration|processing|service|queue|wait|think|taken|total|exec|inter|delta"
    r"|gap|timeto|timeper|zone|between|cpu|inference|prefill|decode|generation|tz|utcoffset"
)
_LAYOUTS: dict[str, tuple[set[str], TimeUnit]] = {
    "Mooncake": ({"timestamp", "inputlength", "outputlength"}, "ms"),
    "BurstGPT": ({"timestamp", "requesttokens", "responsetokens"}, "s"),
}

_PER_SECOND: dict[TimeUnit, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# From 2001 to 2100. The range spans less than a factor of 1,000, so it fits only one unit.
_EPOCH_S = (1e9, 4.1e9)
_WITH_UNIT = re.compile(r"[\d.,]+\s*(?:[uµm]?s|sec|min|h)\b|\d+[hm]\d", re.IGNORECASE)
_ROUNDED = re.compile(r"\d[.,]?\d{0,5}E\+(09|1\d)")
_SPREADSHEET_DAYS = (36_526, 73_051)

_COMPACT = re.compile(
    r"((?:19|20)\d\d)(0\d|1[0-2])([0-3]\d)[T _-]?([0-2]\d)([0-5]\d)([0-5]\d)(?!\d)"
)
_MOMENT = re.compile(r"(|.*?[Tt\s:_])(\d\d?):([0-5]\d)(?::([0-5]\d|60)(?:[.,:](\d+))?)?(?!\d)(.*)")
_AFTER_TIME = re.compile(
    r"\s*(?:([ap])\.?m\b\.?)?\s*(.*?)\s*(?:\s(\d{4}))?\s*(?:\([^()]*\)|\[[^][]*\])?\]?", re.I
)
_OFFSET = re.compile(r"(?:UTC|GMT)?\s*([-+])(\d\d?)(?::?([0-5]\d))?(?:\s+[A-Z]+)?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/. ](\d\d?)[-/. ](\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d)")
# English month and weekday names. Those of `strptime` and pandas follow the user's locale.
_DATE_WORDS = parserinfo()
_LETTERS = re.compile(r"[^\W\d_]+")
_MAX_DATE = 100
_NOT_A_TIME = "is not a date and time. Write one like 2024-03-01 09:30:00.250."


@dataclass(frozen=True)
class TimeColumn:
    header: str
    all_headers: list[str]
    cells: list[str]
    lines: list[int]
    has_semicolons: bool
    """Such a file most likely uses decimal commas, so 1.234 may be more than a thousand."""


def is_time(header: str) -> bool:
    parts, folded = words(header), fold(header)
    if not parts or (_DURATION_WORDS.search(folded) and "timestamp" not in folded):
        return False
    return bool(
        _TIME_WORDS.intersection(parts) or parts[-1] == "at" or _TIME_NAMES.fullmatch(folded)
    )


def _unit_in(header: str) -> TimeUnit | None:
    """The unit that ends a header, as in `offset_ms` and `Time (s)`."""
    last = "".join(words(header)[-1:])
    return next(
        (unit for unit, names in _UNIT_SPELLINGS.items() if re.fullmatch(names, last)), None
    )


def _layout_of(headers: list[str], time_header: str) -> tuple[str, TimeUnit] | None:
    """The public trace that has these columns, and the unit of its times."""
    folded = set(map(fold, headers))
    for name, (columns, unit) in _LAYOUTS.items():
        if columns <= folded and fold(time_header) in columns:
            return name, unit
    return None


def read_times_s(
    column: TimeColumn, unit: TimeUnit | None, order: DateOrder | None, remarks: Remarks
) -> Floats:
    """The times, in the order of the file. Raises SetupError."""
    # The middle row stands for the column, since an odd one is most often the first or the last.
    typical = column.cells[len(column.cells) // 2 - (len(column.cells) == 2)]
    if _WITH_UNIT.match(typical):
        durations_s = _read_each(column, lambda cell: parse_duration_s(cell[:100]), remarks)
        seconds, how = _from_smallest(durations_s), "the units in its cells"
    elif Notation(point=True).read(typical) is not None and not _COMPACT.match(typical):
        return _from_numbers(column, unit, remarks)
    else:
        seconds, how = _dates_s(column, order, remarks), "dates and times"
    unused = " load.time_unit was not needed." if unit else ""
    remarks.note(f"Times are from the column {quote(column.header)}, read as {how}.{unused}")
    return seconds


def _read_each(column: TimeColumn, read: Callable[[str], float], remarks: Remarks) -> Floats:
    """Raises SetupError, with each cell for which `read` raised ValueError."""
    values = np.zeros(len(column.cells))
    for row, cell in enumerate(column.cells):
        try:
            values[row] = read(cell)
        except ValueError as error:
            remarks.problem(str(error), column.lines[row])
    remarks.raise_problems()
    return values


def _numbers(column: TimeColumn, remarks: Remarks) -> Floats:
    with suppress(pa.ArrowInvalid, UnicodeError):
        # A cast that fails still goes through every row, and slowly.
        pa.array(column.cells[:100]).cast(pa.float64())
        plain: Floats = pa.array(column.cells).cast(pa.float64()).to_numpy()
        if np.isfinite(plain).all() and not column.has_semicolons:
            return plain
    notation = Notation.of(column.cells, point_is_ambiguous=column.has_semicolons)

    def read(cell: str) -> float:
        if (number := notation.read(cell)) is None:
            raise ValueError(f"{quote(cell)} is not a number, as the other times are.")
        return number

    return _read_each(column, read, remarks)


def _from_numbers(column: TimeColumn, given: TimeUnit | None, remarks: Remarks) -> Floats:
    numbers = _numbers(column, remarks)
    if all(map(_ROUNDED.fullmatch, column.cells)):
        message = "was rounded by a spreadsheet, and the gaps are lost. Use the original file."
        raise remarks.refusal(f"{quote(column.cells[0])} {message}", column.lines[0])
    epoch = _epoch_unit(numbers, column, remarks) if given is None else None
    if given:
        unit, why = given, "load.time_unit says so"
    elif named := _unit_in(column.header):
        unit, why = named, "its name says so"
    elif epoch:
        unit, why = epoch, "only that unit makes them dates of this century"
    elif layout := _layout_of(column.all_headers, column.header):
        unit, why = layout[1], f"the file has the columns of a {layout[0]} trace"
    else:
        raise remarks.refusal(_ask_for_unit(numbers, column.header), column.lines[0])
    how = f"{_UNIT_NAMES[unit]} because {why}"
    remarks.note(f"Times are from the column {quote(column.header)}, read as {how}.")
    # A float holds an epoch time to a quarter of a microsecond. Digits past that are noise.
    digits = 6 if numbers.max() / _PER_SECOND[unit] >= _EPOCH_S[0] else 9
    return _from_smallest(numbers, _PER_SECOND[unit], digits)


def _epoch_unit(numbers: Floats, column: TimeColumn, remarks: Remarks) -> TimeUnit | None:
    """A count that starts near zero may grow into the range of dates, so the smallest decides."""
    for unit, per_second in _PER_SECOND.items():
        fits = (numbers >= _EPOCH_S[0] * per_second) & (numbers < _EPOCH_S[1] * per_second)
        if fits.all():
            return unit
        if fits[numbers.argmin()] and _unit_in(column.header) is None:
            row = int(fits.argmin())
            raise remarks.refusal(
                f"{quote(column.cells[row])} is not in {_UNIT_NAMES[unit]} since 1970, as other "
                "rows are. Use one unit, or set load.time_unit if these are not dates.",
                column.lines[row],
            )
    return None


def _ask_for_unit(numbers: Floats, header: str) -> str:
    message = (
        f"the column {quote(header)} runs from {numbers.min():.15g} to {numbers.max():.15g}, and "
        "nothing tells its unit. Set load.time_unit to s, ms, us or ns."
    )
    if _SPREADSHEET_DAYS[0] <= numbers.min() and numbers.max() < _SPREADSHEET_DAYS[1]:
        message += " If these are a spreadsheet's day numbers, save them as dates."
    return message


def _from_smallest(numbers: Floats, per_unit: float = 1, digits: int = 9) -> Floats:
    """How many units each number is above the smallest, rounded to drop floating-point noise."""
    with np.errstate(over="ignore"):
        above: Floats = np.round((numbers - numbers.min()) / per_unit, digits)
    return above


class _Hour:
    """A date without its minutes and seconds. Parsing only these keeps a million rows quick."""

    def __init__(self, before: str, hour: str, after: str, cell: str, line: int) -> None:
        """`cell` and `line` are those of the first row in this hour."""
        ending = _AFTER_TIME.fullmatch(after)
        half, self.zone, year = ending.groups("") if ending else ("", after, "")
        day = _LETTERS.sub(_unless_filler, before.lower()).strip(" ,:_[-@")
        self.day, self.number, self.half = f"{day} {year}".strip(), int(hour), half.lower()
        self.cell, self.line = cell, line

    def start_s(self, order: DateOrder) -> float:
        """In seconds since 1970. NaN if it cannot be read."""
        day = _day(self.day, order) if self.day else datetime(2000, 1, 1)
        zone, number = _zone(self.zone), self.number
        if day is None or (self.half and not 1 <= number <= 12) or (self.day and number > 24):
            return math.nan
        if zone is None and not re.fullmatch(r"[A-Za-z]{0,5}", self.zone):
            return math.nan
        of_day = number % 12 + 12 * (self.half == "p") if self.half else number
        with suppress(ValueError, OverflowError):
            return (day.replace(tzinfo=zone or UTC) + timedelta(hours=of_day)).timestamp()
        return math.nan

    def refusal(self, message: str, remarks: Remarks) -> SetupError:
        return remarks.refusal(f"{quote(self.cell)} {message}", self.line)


def _unless_filler(word: re.Match[str]) -> str:
    """Drops a weekday, and words such as `at`, the `T` of ISO dates and the `st` of `1st`."""
    is_filler = _DATE_WORDS.jump(word[0]) or _DATE_WORDS.weekday(word[0][:3]) is not None
    return "" if is_filler else word[0]


def _dates_s(column: TimeColumn, order: DateOrder | None, remarks: Remarks) -> Floats:
    """Seconds from the earliest of the dates. Raises SetupError."""
    cells, lines = column.cells, column.lines
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid, UnicodeError):
            # A cast that fails still goes through every row, and slowly.
            pa.scalar(cells[0]).cast(pa.timestamp("ns", zone))
            iso = pa.array(cells, pa.string()).cast(pa.timestamp("ns", zone))
            whole, nanoseconds = np.divmod(iso.cast(pa.int64()).to_numpy(), 10**9)
            return _from_earliest(whole, nanoseconds / 1e9)
    hours, which, seconds = _group_by_hour(column)
    starts_s = _starts_s(hours, order, remarks)[which]
    for row in np.flatnonzero(np.isnan(starts_s)).tolist():
        remarks.problem(f"{quote(cells[row])} {_NOT_A_TIME}", lines[row])
    remarks.raise_problems()
    _check_zones(hours, remarks)
    offsets_s = _from_earliest(starts_s, seconds)
    if not hours[0].day and (falls := np.flatnonzero(np.diff(offsets_s) < -12 * 3600)).size:
        message = "may be past midnight, or out of order. Add the date to each time."
        raise remarks.refusal(f"{quote(cells[falls[0] + 1])} {message}", lines[falls[0] + 1])
    return offsets_s


def _from_earliest(coarse_s: Floats, fine_s: Floats) -> Floats:
    """Subtracts before it adds, since a float of seconds since 1970 has only six decimals."""
    return _from_smallest((coarse_s - coarse_s.min()) + fine_s)


def _group_by_hour(column: TimeColumn) -> tuple[list[_Hour], Ints, Floats]:
    """The distinct hours, which of them each cell is in, and how many seconds into it."""
    known: dict[tuple[str, str, str], int] = {}
    hours: list[_Hour] = []
    which, seconds = [], []
    for cell, line in zip(column.cells, column.lines, strict=True):
        match = len(cell) <= _MAX_DATE and (
            _MOMENT.fullmatch(cell)
            or _MOMENT.fullmatch(_COMPACT.sub(r"\1-\2-\3 \4:\5:\6", cell))
            # A spreadsheet shows midnight as the date alone.
            or _MOMENT.fullmatch(f"{cell} 00:00")
        )
        before, hour, minute, second, fraction, after = (
            match.groups("0") if match else ("?", "0", "0", "0", "0", "")
        )
        which.append(known.setdefault((before, hour, after), len(known)))
        if len(known) > len(hours):
            hours.append(_Hour(before, hour, after, cell, line))
        seconds.append(int(minute) * 60 + float(f"{second}.{fraction}"))
    return hours, np.array(which), np.array(seconds)


def _starts_s(hours: list[_Hour], order: DateOrder | None, remarks: Remarks) -> Floats:
    """When each hour starts. NaN if it cannot be read, or lacks a day while others have one."""
    for hour in hours:
        if re.fullmatch(r"\d+:\d\d([.,]\d+)?", hour.cell):
            message = "could be hours and minutes, or minutes and seconds. Write it as H:MM:SS."
            raise hour.refusal(message, remarks)
    order = order or _order(hours, remarks)
    has_days = any(hour.day and _day(hour.day, order) for hour in hours)
    return np.array([h.start_s(order) if bool(h.day) == has_days else math.nan for h in hours])


def _order(hours: list[_Hour], remarks: Remarks) -> DateOrder:
    """Whether the day or the month comes first, where that changes the gaps."""
    matches = {hour: match for hour in hours if (match := _YEAR_LAST.fullmatch(hour.day))}
    order: DateOrder = "mdy" if any(int(m[3]) > 12 for m in matches.values()) else "dmy"
    if not matches or len({hour.day for hour in hours}) == 1:
        return order
    # Nobody writes the month first with dots. With a short year, the year too may be first.
    is_clear = any(int(m[1]) > 12 or int(m[3]) > 12 or m[2] == "." for m in matches.values())
    if is_clear and all(len(m[4]) == 4 for m in matches.values()):
        remarks.note(f"Dates were read with the {'day' if order == 'dmy' else 'month'} first.")
        return order
    raise next(iter(matches)).refusal(
        "does not show which number is the day and which the month. "
        "Set load.date_order to dmy or mdy.",
        remarks,
    )


@lru_cache(4096)
def _day(text: str, order: DateOrder) -> datetime | None:
    """None if the text is not a day."""
    numbers, names = re.findall(r"\d+", text), _LETTERS.findall(text)
    if _YEAR_FIRST.fullmatch(text):
        layout = "%Y %m %d"
    elif _YEAR_LAST.fullmatch(text):
        layout = "%d %m %Y" if order == "dmy" else "%m %d %Y"
    elif len(names) == 1 and (month := _DATE_WORDS.month(names[0])):
        layout, numbers = "%m %d %Y", [str(month), *sorted(numbers, key=lambda n: len(n) > 2)]
    else:
        return None
    for year in ("%Y", "%y"):
        with suppress(ValueError):
            return datetime.strptime(" ".join(numbers), layout.replace("%Y", year))
    return None


@cache
def _zone(text: str) -> tzinfo | None:
    """None if the text names no zone, or several."""
    name = text.upper().replace("\N{MINUS SIGN}", "-")
    with suppress(KeyError, ValueError, OSError):
        if offset := _OFFSET.fullmatch(name):
            return datetime.strptime(f"{offset[1]}{offset[2]:0>2}{offset[3] or '00'}", "%z").tzinfo
        if "/" in text:
            return ZoneInfo(text)
        # Email knows North America's abbreviations, but CST is also China's and AST Arabia's.
        if name.isalpha() and name not in ("CST", "AST"):
            in_email = parsedate_to_datetime(f"1 Jan 2000 00:00 {name}").tzinfo
            return in_email or _abbreviations().get(name)
    return None


@cache
def _abbreviations() -> dict[str | None, tzinfo]:
    """The abbreviations in the tz database that stand for only one offset."""
    offsets: dict[str | None, set[timedelta]] = {}
    for zone in map(ZoneInfo, available_timezones()):
        for moment in (datetime(2024, 1, 1, tzinfo=zone), datetime(2024, 7, 1, tzinfo=zone)):
            offsets.setdefault(moment.tzname(), set()).add(moment.utcoffset() or timedelta())
    return {name: timezone(found.pop()) for name, found in offsets.items() if len(found) == 1}


def _check_zones(hours: list[_Hour], remarks: Remarks) -> None:
    """A zone that is missing or unknown does no harm, so long as every row has the same."""
    if len({hour.zone for hour in hours}) == 1:
        return
    for hour in hours:
        if _zone(hour.zone) is None:
            flaw = "a zone whose offset is not known" if hour.zone else "no zone"
            message = f"has {flaw}, and other rows differ. Give each an offset, like +01:00."
            raise hour.refusal(message, remarks)
