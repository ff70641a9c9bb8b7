"""Reads a file of cases: JSON Lines, JSON, YAML, a table or plain text."""

import math
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from stagestorm.errors import KeyPath
from stagestorm.plan.as_typed import is_mapping, pair
from stagestorm.plan.document import MAX_DEPTH, parse_yaml
from stagestorm.plan.files.case_columns import CHECKS, Column, read_cell, read_column, read_metadata
from stagestorm.plan.files.records import (
    JSON_SUFFIXES,
    TOO_DEEP,
    Respelt,
    decode_strictly,
    looks_like_json,
    read_records,
)
from stagestorm.plan.files.table import (
    MAX_TITLE_LINES,
    CsvTable,
    Notation,
    fold,
    is_total,
    read_table,
)
from stagestorm.plan.files.text import Remarks, each_line, quote, read_text
from stagestorm.plan.resolve import VARIABLE
from stagestorm.plan.yaml_traps import Role, role_of

MAX_BYTES = 256 * 2**20
MAX_YAML_BYTES = 16 * 2**20
MAX_LINES = 2_000_000

_YAML = (".yaml", ".yml")
_TABLES = (".csv", ".tsv", ".tab")
_TEXT = (".txt", ".text", "")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_INPUTS = ("input", "turns", "messages")
_NO_CASES = "has no cases."


@dataclass(frozen=True)
class CaseFile:
    data: list[Any]
    lines: dict[KeyPath, int]
    notes: list[str]
    """Sentences for the user on what was assumed or skipped."""


def is_named_like_cases(name: str) -> bool:
    return name.lower().endswith((*_YAML, *JSON_SUFFIXES, *_TABLES, *filter(None, _TEXT)))


def read_cases(path: Path, encoding: str | None = None) -> CaseFile:
    """The cases as a plan would hold them, not yet validated. Raises SetupError."""
    remarks, suffix = Remarks(str(path)), path.suffix.lower()
    max_bytes = MAX_YAML_BYTES if suffix in _YAML else MAX_BYTES
    text = read_text(path, max_bytes, MAX_LINES, encoding, remarks)
    if not text.strip():
        raise remarks.refusal(_NO_CASES)
    if suffix in _YAML:
        cases, lines = _from_yaml(text, remarks)
    else:
        numbered = list(_from_other_formats(text, suffix, remarks))
        cases = [case for _, case in numbered]
        lines = {(index,): line for index, (line, _) in enumerate(numbered)}
    remarks.raise_problems()
    if not cases:
        raise remarks.refusal(_NO_CASES)
    for index, case in enumerate(cases if "${" in text else ()):
        if variable := _ruled_out_variable(case):
            remarks.problem(
                f"rules out {variable}, but no variable is filled in a case file, so that would "
                "check nothing. Move this case into the plan, where $${ keeps the text as it is.",
                lines.get((index,)),
            )
    remarks.raise_problems()
    return CaseFile(cases, lines, remarks.notes)


def _ruled_out_variable(value: Any) -> str | None:
    """A `${VARIABLE}` in a check that rules text out. Any other check would fail, and show it."""
    if isinstance(value, dict):
        if found := VARIABLE.search(str(value.get("not_contains", ""))):
            return found[0]
        if re.search(r"\(\?<?!", pattern := str(value.get("regex", ""))) and (
            found := VARIABLE.search(pattern)
        ):
            return found[0]
        value = list(value.values())
    inside = value if isinstance(value, list) else ()
    return next(filter(None, map(_ruled_out_variable, inside)), None)


def _from_other_formats(text: str, suffix: str, remarks: Remarks) -> Iterable[tuple[int, Any]]:
    """Each case with its line."""
    if suffix not in (*JSON_SUFFIXES, *_TABLES, *_TEXT):
        raise remarks.refusal(
            f"ends in {suffix}, which does not tell its format. "
            "Use .jsonl, .json, .yaml, .csv, .tsv or .txt."
        )
    # As plain text, a table or records saved under .txt would be sent with their checks unread.
    if suffix in JSON_SUFFIXES or (suffix in _TEXT and _holds_records(text)):
        records = read_records(text, decode_strictly, remarks, wrapper="cases")
        return _from_records(_valid_records(records, remarks), remarks)
    if suffix in _TABLES or _holds_a_table(text):
        return _from_table(read_table(text, _has_an_input, remarks), remarks)
    lines = enumerate(map(str.strip, each_line(text)), 1)
    return ((number, {"input": line}) for number, line in lines if line)


def _holds_records(text: str) -> bool:
    return looks_like_json(text) and bool(re.search(r'"(input|turns)"\s*:', text, re.IGNORECASE))


def _holds_a_table(text: str) -> bool:
    """Whether it starts with a header that has `input`, or has one with a check under a title."""
    top = text.lstrip().split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]
    for number, line in enumerate(top):
        names = [name.strip(' "').lower() for name in re.split(r"[\t;,|]", line)]
        if "input" in names and (number == 0 or "\t" in line or "expect" in line.lower()):
            return True
    return False


def _valid_records(
    records: Iterable[tuple[int, Any]], remarks: Remarks
) -> Iterator[tuple[int, Any]]:
    for line, record in records:
        if why := _why_invalid(record, MAX_DEPTH):
            remarks.problem(why, line)
        else:
            yield line, record


def _why_invalid(value: Any, depth_left: int) -> str | None:
    """Finds what JSON allows but a plan's YAML does not."""
    if isinstance(value, str):
        is_broken = not value.isascii() and _HALF_A_CHARACTER.search(value)
        return "has a \\u escape that is half of a character." if is_broken else None
    if not isinstance(value, dict | list):
        return None
    if depth_left == 0:
        return TOO_DEEP
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return next(filter(None, (_why_invalid(item, depth_left - 1) for item in inside)), None)


def _from_yaml(text: str, remarks: Remarks) -> tuple[list[Any], dict[KeyPath, int]]:
    """The cases, and the line of each value in them."""
    document = parse_yaml(text, remarks.file)
    for problem in document.problems:
        name = next((step for step in reversed(problem.key) if isinstance(step, str)), "input")
        remarks.problem(f"{quote(name)} {problem.message}", problem.line)
    root: KeyPath = ()
    if isinstance(document.data, dict):
        root = tuple(key for key in document.data if key.lower() == "cases")[:1]
        for key in document.data.keys() - root if root else ():
            message = f"has {quote(key)} beside 'cases', which must be all it holds."
            remarks.problem(message, document.lines[key,])
    remarks.raise_problems()
    cases = document.at(root) or []
    if not isinstance(cases, list):
        message = "is not a list of cases. Start each case with '- '."
        raise remarks.refusal(message, document.lines[root])
    return cases, {key[len(root) :]: line for key, line in document.lines.items()}


def _has_an_input(names: Iterable[str]) -> bool:
    return any(map(_is_input, names))


@cache
def _is_input(name: str) -> bool:
    return fold(name) in _INPUTS


def _from_table(table: CsvTable, remarks: Remarks) -> Iterator[tuple[int, Any]]:
    if not _has_an_input(table.header):
        found = ", ".join(map(quote, table.header[:20]))
        raise remarks.refusal(f"has no column named input. Its columns are {found}.", table.line)
    columns = _columns(table, remarks)
    rows = list(table.rows)
    if len(rows) > 1 and is_total(rows[-1][1]):
        remarks.problem(
            "looks like a total. Delete it, or move it up if it is a case.", rows[-1][0]
        )
    cases: dict[int, dict[str, Any]] = {line: {} for line, _ in rows}
    for index, header in enumerate(table.header):
        filled = {line: row[index] for line, row in rows if row[index]}
        if index in columns:
            _fill_column(cases, columns[index], filled, remarks)
        elif filled and not fold(header):
            line, cell = next(iter(filled.items()))
            message = f"has {quote(cell)} in column {index + 1}, which has no name. Give it one."
            remarks.problem(message, line)
    _note_metadata(columns.values(), remarks)
    for line, case in cases.items():
        if not case.keys() & _INPUTS:
            remarks.problem("has no input. Fill it in, or delete the row.", line)
        yield line, case


def _from_records(
    records: Iterable[tuple[int, Any]], remarks: Remarks
) -> Iterator[tuple[int, Any]]:
    """JSON has types of its own, so only the keys are read as a table's are."""
    columns: dict[str, Column | None] = {}
    nulls = []
    for line, record in records:
        if not isinstance(record, dict):
            yield line, record
            continue
        if not _has_an_input(record):
            found = ", ".join(map(quote, list(record)[:20])) or "none"
            remarks.problem(f"has no key named input. Its keys are {found}.", line)
            continue
        case: dict[str, Any] = {}
        for name, value in record.items():
            if name not in columns:
                columns[name] = _column(name, line, remarks)
            if (column := columns[name]) is None:
                continue
            value = _record_value(column, value)
            if not _is_blank(column, value):
                _put(case, column, _nested_under(column.operators, value), line, remarks)
            elif column.key in CHECKS:
                nulls.append(line)
        yield line, case
    _note_metadata(filter(None, columns.values()), remarks)
    remarks.note_lines("A check that is null or empty checks nothing", list(dict.fromkeys(nulls)))


def _record_value(column: Column, value: Any) -> Any:
    if column.key == "outcome" and isinstance(value, str):
        return value.strip().lower()
    return _as_typed(value, (0, column.key)) if column.key in (*CHECKS, "turns") else value


def _as_typed(value: Any, key: KeyPath) -> Any:
    """Keeps the original text of each number in a check."""
    if isinstance(value, dict):
        return {name: _as_typed(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_typed(item, (*key, index)) for index, item in enumerate(value)]
    if isinstance(value, Respelt) and role_of(key) in (Role.TEXT, Role.VALUE):
        return pair(value.text, float(value))
    return value


def _column(header: str, line: int, remarks: Remarks) -> Column | None:
    try:
        return read_column(header, remarks)
    except ValueError as error:
        remarks.problem(str(error), line)
        return None


def _columns(table: CsvTable, remarks: Remarks) -> dict[int, Column]:
    columns = {}
    seen: dict[object, Column] = {}
    for index, header in enumerate(table.header):
        if fold(header) and (column := _column(header, table.line, remarks)):
            first = seen.setdefault((column.key, column.inner, column.operators), column)
            if first is column:
                columns[index] = column
            else:
                both = f"{quote(first.header)} and {quote(header)}"
                remarks.problem(f"{both} are the same column. Keep one.", table.line)
    return columns


def _fill_column(
    cases: dict[int, dict[str, Any]], column: Column, filled: dict[int, str], remarks: Remarks
) -> None:
    # Cells repeat down a column, and one that holds YAML is slow to read.
    distinct = list(dict.fromkeys(filled.values()))
    notation = Notation.of(distinct)
    values: dict[str, Any] = {}
    if column.key == "metadata" and column.inner:
        values = dict(zip(distinct, read_metadata(distinct, notation), strict=True))
    for line, cell in filled.items():
        try:
            if cell not in values:
                values[cell] = read_cell(column, cell, notation)
        except ValueError as error:
            remarks.problem(f"{column.header}: {error}", line)
        else:
            _put(cases[line], column, deepcopy(values[cell]), line, remarks)


def _is_blank(column: Column, value: Any) -> bool:
    """An export writes null, NaN or "" where its table had a blank cell."""
    if column.key == "input" or (column.key in CHECKS and not column.inner and value == ""):
        return False
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _nested_under(operators: tuple[str, ...], value: Any) -> Any:
    return {operators[0]: _nested_under(operators[1:], value)} if operators else value


def _put(case: dict[str, Any], column: Column, value: Any, line: int, remarks: Remarks) -> None:
    if column.inner:
        value = {column.inner: value}
    elif column.key in CHECKS and not is_mapping(value):
        value = {"$": value}
    try:
        case[column.key] = _join(case[column.key], value, column) if column.key in case else value
    except ValueError:
        remarks.problem(f"{quote(column.header)} sets what is already set. Keep one.", line)


def _join(old: Any, new: Any, column: Column) -> dict[str, Any]:
    """Merges two mappings. Raises ValueError rather than let a value replace another."""
    if column.key not in (*CHECKS, "metadata") or not all(isinstance(v, dict) for v in (old, new)):
        raise ValueError
    shared = old.keys() & new.keys()
    if shared and column.key == "metadata":
        raise ValueError
    return {**old, **new, **{path: _join_checks(old[path], new[path]) for path in shared}}


def _join_checks(*checks: Any) -> dict[str, Any]:
    old, new = (check if is_mapping(check) else {"equals": check} for check in checks)
    shared = old.keys() & new.keys()
    if shared - {"length"}:
        raise ValueError
    return {**old, **new, **{name: _join_checks(old[name], new[name]) for name in shared}}


def _note_metadata(columns: Iterable[Column], remarks: Remarks) -> None:
    names = [column.inner for column in columns if column.key == "metadata" and column.inner]
    if names:
        remarks.note(f"Passed as metadata, and not checked: {', '.join(dict.fromkeys(names))}.")
