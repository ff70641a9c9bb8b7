"""Dates with a time of day, in the spellings of logs, databases and spreadsheets."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagestorm.plan.files.numbers import from_least
from stagestorm.plan.files.remarks import Remarks, quote

DateOrder = Literal["dmy", "mdy"]

COMPACT = re.compile(
    r"((?:19|20)\d\d)(0\d|1[0-2])([0-3]\d)[T _-]?([0-2]\d)([0-5]\d)([0-5]\d)(?!\d)"
)
_MOMENT = re.compile(r"(|.*?[Tt\s:_])(\d\d?):([0-5]\d)(?::([0-5]\d|60)(?:[.,:](\d+))?)?(?!\d)(.*)")
_AFTER_TIME = re.compile(
    r"\s*(?:([ap])\.?m\b\.?)?\s*(.*?)\s*(?:\s(\d{4}))?\s*(?:\([^()]*\)|\[[^][]*\])?\]?", re.I
)
_OFFSET = re.compile(r"(?:UTC|GMT)?\s*([-+])(\d\d?)(?::?([0-5]\d))?(?:\s+[A-Z]+)?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/. ](\d\d?)[-/. ](\d\d?)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d)")
# Written out, because the calendar module names months in the user's locale.
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAY = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|\bat\b")
# CST and IST are left out: each names several zones.
_ZONE_HOURS = {
    "Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "BST": 1, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2,
    "EET": 2, "EEST": 3, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
}  # fmt: skip
_MAX_DATE = 100
_NOT_A_TIME = "is not a date and time. Write one like 2024-03-01 09:30:00.250."


@dataclass(frozen=True)
class _Hour:
    """All of a date but its minutes and seconds. A million rows have only a few of these."""

    day: str
    hour: int
    half: str
    zone: str

    @classmethod
    def of(cls, before: str, hour: str, after: str) -> "_Hour":
        ending = _AFTER_TIME.fullmatch(after)
        half, zone, year = ending.groups("") if ending else ("", after, "")
        day = _WEEKDAY.sub("", re.sub(r"(?<=\d)t$", "", before.lower())).strip(" ,:_[-@")
        return cls(f"{day} {year}".strip(), int(hour), half.lower(), zone)


def read_dates_s(
    cells: list[str], lines: list[int], order: DateOrder | None, remarks: Remarks
) -> NDArray[np.float64]:
    """Seconds from the earliest of the dates. Raises SetupError."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid, UnicodeError):
            # A cast that fails still goes through every row, and slowly.
            pa.scalar(cells[0]).cast(pa.timestamp("ns", zone))
            iso = pa.array(cells, pa.string()).cast(pa.timestamp("ns", zone))
            whole, nanoseconds = np.divmod(iso.cast(pa.int64()).to_numpy(), 10**9)
            return _from_earliest(whole, nanoseconds / 1e9)
    hours, which, seconds = _take_apart(cells)
    first_rows = np.unique(which, return_index=True)[1].tolist()
    examples = [(cells[row], lines[row]) for row in first_rows]
    starts = _starts_s(hours, examples, order, remarks)
    for row in np.flatnonzero(np.isnan(starts[which])).tolist():
        remarks.problem(f"{quote(cells[row])} {_NOT_A_TIME}", lines[row])
    remarks.raise_problems()
    _check_zones(hours, examples, remarks)
    offsets_s = _from_earliest(starts[which], seconds)
    if not hours[0].day and (falls := np.flatnonzero(np.diff(offsets_s) < -12 * 3600)).size:
        message = "may be past midnight, or out of order. Add the date to each time."
        raise remarks.refusal(f"{quote(cells[falls[0] + 1])} {message}", lines[falls[0] + 1])
    return offsets_s


def _from_earliest(
    coarse_s: NDArray[np.float64], fine_s: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The two are added last: seconds since 1970 leave a float no room for a seventh decimal."""
    seconds = (coarse_s - coarse_s.min()) + fine_s
    return from_least(seconds)


def _take_apart(cells: list[str]) -> tuple[list[_Hour], NDArray[np.intp], NDArray[np.float64]]:
    """The distinct hours, which of them each cell is in, and how many seconds into it."""
    known: dict[tuple[str, str, str], int] = {}
    which, seconds = [], []
    for cell in cells:
        match = len(cell) <= _MAX_DATE and (
            _MOMENT.fullmatch(cell)
            or _MOMENT.fullmatch(COMPACT.sub(r"\1-\2-\3 \4:\5:\6", cell))
            # A spreadsheet shows midnight as the date alone.
            or _MOMENT.fullmatch(f"{cell} 00:00")
        )
        before, hour, minute, second, fraction, after = (
            match.groups("0") if match else ("?", "0", "0", "0", "0", "")
        )
        which.append(known.setdefault((before, hour, after), len(known)))
        seconds.append(int(minute) * 60 + float(f"{second}.{fraction}"))
    return [_Hour.of(*parts) for parts in known], np.array(which), np.array(seconds)


def _starts_s(
    hours: list[_Hour], examples: list[tuple[str, int]], order: DateOrder | None, remarks: Remarks
) -> NDArray[np.float64]:
    """When each hour starts, or NaN if it cannot be read."""
    for cell, line in examples:
        if re.fullmatch(r"\d+:\d\d([.,]\d+)?", cell):
            message = "could be hours and minutes, or minutes and seconds. Write it as H:MM:SS."
            raise remarks.refusal(f"{quote(cell)} {message}", line)
    order = order or _order(hours, examples, remarks)
    has_days = any(hour.day and _day(hour.day, order) for hour in hours)
    starts_s = np.full(len(hours), np.nan)
    for index, hour in enumerate(hours):
        if bool(hour.day) == has_days:
            with suppress(ValueError, OverflowError):
                starts_s[index] = _start_s(hour, order)
    return starts_s


def _start_s(hour: _Hour, order: DateOrder) -> float:
    day = _day(hour.day, order) if hour.day else (2000, 1, 1)
    zone = _zone(hour.zone)
    if day is None or (hour.half and not 1 <= hour.hour <= 12) or (hour.day and hour.hour > 24):
        raise ValueError
    if zone is None and not re.fullmatch(r"[A-Za-z]{0,5}", hour.zone):
        raise ValueError
    of_day = hour.hour % 12 + 12 * (hour.half == "p") if hour.half else hour.hour
    return (datetime(*day, tzinfo=zone or UTC) + timedelta(hours=of_day)).timestamp()


def _order(hours: list[_Hour], examples: list[tuple[str, int]], remarks: Remarks) -> DateOrder:
    """Whether the day or the month comes first, where that changes the gaps."""
    days = {
        hour.day: (match, example)
        for hour, example in zip(reversed(hours), reversed(examples), strict=True)
        if (match := _YEAR_LAST.fullmatch(hour.day))
    }
    if not days:
        return "dmy"
    matches = [match for match, _ in days.values()]
    order: DateOrder = "mdy" if any(int(match[3]) > 12 for match in matches) else "dmy"
    if len({hour.day for hour in hours}) == 1:
        return order
    # Nobody writes the month first with dots. With a short year, the year too may be first.
    is_told = any(int(m[1]) > 12 or int(m[3]) > 12 or m[2] == "." for m in matches)
    if is_told and all(len(match[4]) == 4 for match in matches):
        remarks.note(f"Dates were read with the {'day' if order == 'dmy' else 'month'} first.")
        return order
    cell, line = min((example for _, example in days.values()), key=lambda example: example[1])
    raise remarks.refusal(
        f"{quote(cell)} does not show which number is the day and which the month. "
        "Set load.date_order to dmy or mdy.",
        line,
    )


def _day(text: str, order: DateOrder) -> tuple[int, int, int] | None:
    if match := _YEAR_FIRST.fullmatch(text):
        return int(match[1]), int(match[2]), int(match[3])
    if match := _YEAR_LAST.fullmatch(text):
        day, month = (match[1], match[3]) if order == "dmy" else (match[3], match[1])
        return _year(match[4]), int(month), int(day)
    names = re.findall(r"[^\W\d]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text))
    numbers = sorted(re.findall(r"\d+", text), key=lambda number: len(number) > 2)
    if len(names) == 1 and len(names[0]) >= 3 and len(numbers) == 2:
        for number, name in enumerate(_MONTHS.split(), 1):
            if name.startswith(names[0]):
                return _year(numbers[1]), number, int(numbers[0])
    return None


def _year(digits: str) -> int:
    return int(digits) + (2000 if len(digits) <= 2 else 0)


@cache
def _zone(text: str) -> tzinfo | None:
    if text.upper() in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[text.upper()]))
    if match := _OFFSET.fullmatch(text.upper().replace("\N{MINUS SIGN}", "-")):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return timezone(-offset if match[1] == "-" else offset)
    if "/" in text:
        with suppress(KeyError, ValueError, OSError):
            return ZoneInfo(text)
    return None


def _check_zones(hours: list[_Hour], examples: list[tuple[str, int]], remarks: Remarks) -> None:
    """A zone that is missing or unknown does no harm, so long as every row has the same."""
    if len({hour.zone for hour in hours}) == 1:
        return
    for hour, (cell, line) in zip(hours, examples, strict=True):
        if _zone(hour.zone) is None:
            fault = "a zone whose offset is not known" if hour.zone else "no zone"
            message = f"has {fault}, and other rows differ. Give each an offset, like +01:00."
            raise remarks.refusal(f"{quote(cell)} {message}", line)
