"""Turns a trace's time column into seconds from its earliest request."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagestorm.plan.files.dates import COMPACT, DateOrder, read_dates_s
from stagestorm.plan.files.numbers import Notation, from_least
from stagestorm.plan.files.remarks import Remarks, quote
from stagestorm.plan.files.trace_columns import TimeUnit, layout_of, unit_in
from stagestorm.units import parse_duration_s

_PER_SECOND: dict[TimeUnit, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# From 2001 to 2100. The range spans less than a factor of 1,000, so it fits only one unit.
_EPOCH_S = (1e9, 4.1e9)
_WITH_UNIT = re.compile(r"[\d.,]+\s*(?:[uµm]?s|sec|min|h)\b|\d+[hm]\d", re.IGNORECASE)
_ROUNDED = re.compile(r"\d[.,]?\d{0,5}E\+(09|1\d)")
_SPREADSHEET_DAYS = (36_526, 73_051)


@dataclass(frozen=True)
class TimeColumn:
    header: str
    beside: list[str]
    """All the headers of the file."""
    cells: list[str]
    lines: list[int]
    has_semicolons: bool
    """Such a file most likely comes from where 1.234 is more than a thousand."""


def read_times_s(
    column: TimeColumn, unit: TimeUnit | None, order: DateOrder | None, remarks: Remarks
) -> NDArray[np.float64]:
    """In the order of the file. Raises SetupError."""
    # The middle row stands for the column, since an odd one is most often the first or the last.
    typical = column.cells[len(column.cells) // 2 - (len(column.cells) == 2)]
    if _WITH_UNIT.match(typical):
        seconds, how = _durations_s(column, remarks), "the units in its cells"
    elif _is_number(typical) and not COMPACT.match(typical):
        return _from_numbers(column, unit, remarks)
    else:
        seconds, how = read_dates_s(column.cells, column.lines, order, remarks), "dates and times"
    unused = " load.time_unit was not needed." if unit else ""
    remarks.note(f"Times are from the column {quote(column.header)}, read as {how}.{unused}")
    return seconds


def _is_number(cell: str) -> bool:
    return Notation(point=True).read(cell) is not None


def _durations_s(column: TimeColumn, remarks: Remarks) -> NDArray[np.float64]:
    seconds = np.zeros(len(column.cells))
    for row, cell in enumerate(column.cells):
        try:
            seconds[row] = parse_duration_s(cell[:100])
        except ValueError as error:
            remarks.problem(str(error), column.lines[row])
    remarks.raise_problems()
    return from_least(seconds)


def _numbers(column: TimeColumn, remarks: Remarks) -> NDArray[np.float64]:
    with suppress(pa.ArrowInvalid, UnicodeError):
        # A cast that fails still goes through every row, and slowly.
        pa.array(column.cells[:100]).cast(pa.float64())
        plain: NDArray[np.float64] = pa.array(column.cells).cast(pa.float64()).to_numpy()
        if np.isfinite(plain).all() and not column.has_semicolons:
            return plain
    notation = Notation.of(column.cells, doubt_points=column.has_semicolons)
    numbers = np.zeros(len(column.cells))
    for row, cell in enumerate(column.cells):
        try:
            if (number := notation.read(cell)) is None:
                raise ValueError(f"{quote(cell)} is not a number, as the other times are.")
            numbers[row] = number
        except ValueError as error:
            remarks.problem(str(error), column.lines[row])
    remarks.raise_problems()
    return numbers


def _from_numbers(
    column: TimeColumn, given: TimeUnit | None, remarks: Remarks
) -> NDArray[np.float64]:
    numbers = _numbers(column, remarks)
    if all(map(_ROUNDED.fullmatch, column.cells)):
        message = "was rounded by a spreadsheet, and the gaps are lost. Use the original file."
        raise remarks.refusal(f"{quote(column.cells[0])} {message}", column.lines[0])
    epoch = _epoch_unit(numbers, column, remarks) if given is None else None
    if given:
        unit, why = given, "load.time_unit says so"
    elif named := unit_in(column.header):
        unit, why = named, "its name says so"
    elif epoch:
        unit, why = epoch, "only that unit makes them dates of this century"
    elif layout := layout_of(column.beside, column.header):
        unit, why = layout[1], f"the file has the columns of a {layout[0]} trace"
    else:
        raise remarks.refusal(_no_unit(numbers, column.header), column.lines[0])
    remarks.note(
        f"Times are from the column {quote(column.header)}, read as {_NAMES[unit]} because {why}."
    )
    # A float holds an epoch time to a quarter of a microsecond. Digits past that are noise.
    digits = 6 if numbers.max() / _PER_SECOND[unit] >= _EPOCH_S[0] else 9
    return from_least(numbers, _PER_SECOND[unit], digits)


def _epoch_unit(
    numbers: NDArray[np.float64], column: TimeColumn, remarks: Remarks
) -> TimeUnit | None:
    """A count that starts near zero may grow into the range of dates, so the least row decides."""
    for unit, per_second in _PER_SECOND.items():
        fits = (numbers >= _EPOCH_S[0] * per_second) & (numbers < _EPOCH_S[1] * per_second)
        if fits.all():
            return unit
        if fits[numbers.argmin()] and unit_in(column.header) is None:
            row = int(fits.argmin())
            raise remarks.refusal(
                f"{quote(column.cells[row])} is not in {_NAMES[unit]} since 1970, as other rows "
                "are. Use one unit, or set load.time_unit if these are not dates.",
                column.lines[row],
            )
    return None


def _no_unit(numbers: NDArray[np.float64], header: str) -> str:
    message = (
        f"the column {quote(header)} runs from {numbers.min():.15g} to {numbers.max():.15g}, and "
        "nothing tells its unit. Set load.time_unit to s, ms, us or ns."
    )
    if _SPREADSHEET_DAYS[0] <= numbers.min() and numbers.max() < _SPREADSHEET_DAYS[1]:
        message += " If these are a spreadsheet's day numbers, save them as dates."
    return message
