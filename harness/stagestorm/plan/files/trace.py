"""Reads a log of requests, in CSV or JSON Lines, for the gaps between them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress
from operator import not_
from pathlib import Path

import numpy as np

from stagestorm.errors import suggest
from stagestorm.plan.files.records import (
    JSON_SUFFIXES,
    decode_quickly,
    looks_like_json,
    read_records,
)
from stagestorm.plan.files.table import MAX_COLUMNS, Notation, fold, is_total, read_table, words
from stagestorm.plan.files.text import Remarks, quote, read_text
from stagestorm.plan.files.times import DateOrder, TimeColumn, TimeUnit, is_time, read_times_s
from stagestorm.record.tables import Floats
from stagestorm.units import count_of, format_s

MAX_BYTES = 2**30
MAX_LINES = 20_000_000
MAX_SPAN_S = 10 * 366 * 86_400

_BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_ROLES = {
    "input_tokens": r"input|in|prompt|context|request|prefill",
    "output_tokens": r"output|out|completion|generated|response|decode",
}


@dataclass(frozen=True)
class RequestLog:
    offsets_s: Floats
    """Sorted, and the first is 0. Requests at equal times keep the order of the file."""
    tokens: dict[str, Floats]
    """Token counts in the same order, by header and by role. NaN where a cell is blank."""
    notes: list[str]
    """Sentences for the user on how the file was read."""


@dataclass(frozen=True)
class _Columns:
    headers: list[str]
    line: int
    """The line of the headers."""
    lines: list[int]
    cells: dict[str, list[str]]
    """Only the columns that may be needed, since a log may hold whole prompts too."""
    has_semicolons: bool = False


def read_trace(
    path: Path,
    time_column: str | None = None,
    time_unit: TimeUnit | None = None,
    date_order: DateOrder | None = None,
    encoding: str | None = None,
) -> RequestLog:
    """Raises SetupError. If the file is ambiguous, the error names the option that settles it."""

    def may_be_time(header: str) -> bool:
        return is_time(header) if time_column is None else fold(header) == fold(time_column)

    remarks = Remarks(str(path))
    log = _read_log(path, encoding, may_be_time, remarks)
    if total := next(filter(_counts_requests, log.headers), None):
        raise remarks.refusal(
            f"has the column {quote(total)}, so its rows look like totals, and each would be "
            "replayed as one request. Write rates as phases, or rename the column if they are not."
        )
    column = _time_column(log, list(filter(may_be_time, log.headers)), time_column, remarks)
    tokens = _tokens(log, column.header, remarks)
    times_s = read_times_s(column, time_unit, date_order, remarks)
    remarks.raise_problems()
    order = np.argsort(times_s, kind="stable")
    _check_times(times_s, column, remarks)
    return RequestLog(
        times_s[order], {name: row[order] for name, row in tokens.items()}, remarks.notes
    )


def _read_log(
    path: Path, encoding: str | None, may_be_time: Callable[[str], bool], remarks: Remarks
) -> _Columns:
    text = read_text(path, MAX_BYTES, MAX_LINES, encoding, remarks)
    if not text or text.isspace():
        raise remarks.refusal("has no requests.")
    is_json = path.suffix.lower() in JSON_SUFFIXES or looks_like_json(text)
    log = (_from_records if is_json else _from_table)(text, may_be_time, remarks)
    if not log.lines:
        remarks.raise_problems()
        raise remarks.refusal("has no requests. It needs a header, and a row for each request.")
    return log


def _from_table(text: str, may_be_time: Callable[[str], bool], remarks: Remarks) -> _Columns:
    def is_header(cells: list[str]) -> bool:
        # `Date,2024-03-01` is a line of a title, and `Times of March 2024` is no column.
        names = [cell for cell in cells if not re.search(r"\d{4}|\d:\d", cell)]
        return any(map(may_be_time, names)) and not any(re.match(r"\d+\W\d", c) for c in cells)

    table = read_table(text, is_header, remarks)
    kept: dict[str, list[str]] = {}
    for header in table.header:
        if header in kept:
            raise remarks.refusal(f"has two columns named {quote(header)}.", table.line)
        if may_be_time(header) or _counts_tokens(header):
            kept[header] = []
    appenders = [(table.header.index(header), cells.append) for header, cells in kept.items()]
    lines = []
    for line, row in table.rows:
        lines.append(line)
        for index, append in appenders:
            append(row[index])
    if lines and is_total(row):
        remarks.note_lines("A row of totals was skipped", [lines.pop()])
        kept = {header: cells[:-1] for header, cells in kept.items()}
    return _Columns(table.header, table.line, lines, kept, table.separator == ";")


def _from_records(text: str, may_be_time: Callable[[str], bool], remarks: Remarks) -> _Columns:
    headers: dict[str, None] = {}
    kept: dict[str, list[str]] = {}
    lines: list[int] = []
    counts_usage = lru_cache(MAX_COLUMNS)(_counts_tokens)
    for line, record in read_records(text, decode_quickly, remarks, wrapper="requests"):
        if not isinstance(record, dict):
            remarks.problem('is not a record. Write one like {"time_s": 0.5}.', line)
            continue
        if isinstance(usage := record.get("usage"), dict):
            record = {key: usage[key] for key in filter(counts_usage, usage)} | record
        if not record.keys() <= headers.keys():
            for key in (key for key in record if key not in headers):
                if may_be_time(key) or _counts_tokens(key):
                    kept[key] = [""] * len(lines)
            headers.update(dict.fromkeys(record))
            if len(headers) > MAX_COLUMNS:
                raise remarks.refusal(f"has more than the limit of {MAX_COLUMNS:,} keys.", line)
        lines.append(line)
        for key, cells in kept.items():
            cells.append("" if (value := record.get(key)) is None else str(value).strip())
    return _Columns(list(headers), lines[0] if lines else 1, lines, kept)


def _time_column(
    log: _Columns, found: list[str], named: str | None, remarks: Remarks
) -> TimeColumn:
    """The cells of the time column. A row that has no time is reported as a problem."""
    if named and named in found:
        found = [named]
    by_name = {fold(header): log.cells[header] for header in found}
    if by_name.keys() == {"date", "time"} and re.match(r"\d\d?:\d\d", by_name["time"][0]):
        pairs = zip(by_name["date"], by_name["time"], strict=True)
        header, cells = " and ".join(found), [day and at and f"{day} {at}" for day, at in pairs]
    elif len(found) == 1:
        header, cells = found[0], log.cells[found[0]]
    else:
        raise remarks.refusal(_no_time_column_message(log.headers, found, named), log.line)
    lines = list(compress(log.lines, cells))
    for line in compress(log.lines, map(not_, cells)):
        remarks.problem(f"has no {quote(header)}. Fill it in, or delete the row.", line)
    if not lines:
        remarks.raise_problems()
    return TimeColumn(header, log.headers, list(filter(None, cells)), lines, log.has_semicolons)


def _no_time_column_message(headers: list[str], found: list[str], named: str | None) -> str:
    if found:
        return (
            f"has several columns of times: {', '.join(map(quote, found))}. "
            "Set load.time_column to the one that says when a request arrived."
        )
    if named is not None:
        return f"has no column {quote(named)}, as load.time_column says. {suggest(named, headers)}"
    return (
        f"has no column that is named like a time, among {', '.join(map(quote, headers[:20]))}. "
        "Set load.time_column, or add a header if there is none."
    )


def _token_role(header: str) -> str | None:
    for role, names in _ROLES.items():
        pattern = rf"(n|num|usage)?(({names})(tokens?(count)?|len|length)|tokens({names}))"
        if re.fullmatch(pattern, fold(header)):
            return role
    return None


def _counts_tokens(header: str) -> bool:
    """`tokens_per_s` is a rate, and a lone `token` is a credential."""
    is_count = re.fullmatch(r".*(tokens|tokencount)", fold(header)) and "per" not in words(header)
    return bool(is_count or _token_role(header))


def _counts_requests(header: str) -> bool:
    """Such a column means that a row is a total, and not one request."""
    pattern = r"(n|num|total)?(requests|hits)(s|persec(ond)?|count)?|(request)?count|[rq]ps"
    return bool(re.fullmatch(pattern, fold(header)))


def _tokens(log: _Columns, time_header: str, remarks: Remarks) -> dict[str, Floats]:
    tokens = {
        header: _counts(header, cells, log.lines, remarks)
        for header, cells in log.cells.items()
        if header != time_header and _counts_tokens(header)
    }
    for role in dict.fromkeys(filter(None, map(_token_role, tokens))):
        if role in tokens:
            continue
        headers = [header for header in tokens if _token_role(header) == role]
        if len(headers) == 1:
            tokens[role] = tokens[headers[0]]
            remarks.note(f"The column {quote(headers[0])} is also passed as {role}.")
        else:
            remarks.note(f"{role} is not set: it could be {' or '.join(map(quote, headers))}.")
    return tokens


def _counts(header: str, cells: list[str], lines: list[int], remarks: Remarks) -> Floats:
    counts = {cell: _count(cell) for cell in set(cells)}
    if None in counts.values():
        for line, cell in zip(lines, cells, strict=True):
            if counts[cell] is None:
                remarks.problem(f"{header}: {quote(cell)} is not a count of tokens.", line)
    return np.array([counts[cell] for cell in cells], dtype=np.float64)


def _count(cell: str) -> float | None:
    if cell.lower() in _BLANKS:
        return math.nan
    # A count is whole, so in both 1.200 and 1,200 the mark separates thousands.
    if not isinstance(number := Notation(comma=True).read(cell), int):
        number = Notation(point=True).read(cell)
    return number if number is not None and number >= 0 else None


def _check_times(times_s: Floats, column: TimeColumn, remarks: Remarks) -> None:
    """Reports times that can be read, but may not be what the user expects."""
    span_s = float(times_s.max())
    if span_s > MAX_SPAN_S:
        first, last = int(times_s.argmin()), int(times_s.argmax())
        raise remarks.refusal(
            f"{quote(column.cells[first])} is more than 10 years before "
            f"{quote(column.cells[last])} on line {column.lines[last]}. "
            "Correct the row that is wrong, or set load.time_unit.",
            column.lines[first],
        )
    early = np.flatnonzero(np.diff(times_s) < 0) + 1
    remarks.note_lines(
        "Rows were sorted by time, as some are earlier than the one above",
        [column.lines[row] for row in early.tolist()],
    )
    remarks.note(f"The trace has {count_of(len(times_s), 'request')} over {format_s(span_s)}.")
    if 2 * (moments := len(np.unique(times_s))) < len(times_s):
        remarks.note(f"They fall on only {count_of(moments, 'distinct time')}, so come in bursts.")
