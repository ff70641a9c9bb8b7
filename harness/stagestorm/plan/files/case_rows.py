"""Turns the rows of a table, and flat records, into cases as a plan would hold them."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import cache
from typing import Any

from stagestorm.errors import KeyPath
from stagestorm.plan.as_typed import is_mapping, pair
from stagestorm.plan.checks import Check
from stagestorm.plan.files import cells
from stagestorm.plan.files.case_columns import CHECKS, Column, read_column
from stagestorm.plan.files.headers import fold
from stagestorm.plan.files.numbers import Notation
from stagestorm.plan.files.records import Respelt
from stagestorm.plan.files.remarks import Remarks, quote
from stagestorm.plan.files.table import Table, is_total
from stagestorm.plan.yaml_traps import Role, role_of

_INPUTS = ("input", "turns", "messages")


def names_an_input(header: list[str]) -> bool:
    return any(fold(name) in _INPUTS for name in header)


def cases_of_table(table: Table, remarks: Remarks) -> Iterator[tuple[int, Any]]:
    if not names_an_input(table.header):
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
            _fill(cases, columns[index], filled, remarks)
        elif filled and not fold(header):
            line, cell = next(iter(filled.items()))
            message = f"has {quote(cell)} in column {index + 1}, which has no name. Give it one."
            remarks.problem(message, line)
    _note_metadata(columns.values(), remarks)
    for line, case in cases.items():
        if not case.keys() & _INPUTS:
            remarks.problem("has no input. Fill it in, or delete the row.", line)
        yield line, case


def cases_of_records(
    records: Iterable[tuple[int, Any]], remarks: Remarks
) -> Iterator[tuple[int, Any]]:
    """JSON has types of its own, so only the keys are read as a table's are."""
    columns: dict[str, Column | None] = {}
    nulls = []
    for line, record in records:
        if not isinstance(record, dict):
            yield line, record
            continue
        if not any(map(_names_an_input, record)):
            found = ", ".join(map(quote, list(record)[:20])) or "none"
            remarks.problem(f"has no key named input. Its keys are {found}.", line)
            continue
        case: dict[str, Any] = {}
        for name, value in record.items():
            if name not in columns:
                columns[name] = _column(name, line, remarks)
            if (column := columns[name]) is None:
                continue
            value = _of_record(column, value)
            if not _is_blank(column, value):
                _put(case, column, _under(column.operators, value), line, remarks)
            elif column.key in CHECKS:
                nulls.append(line)
        yield line, case
    _note_metadata(filter(None, columns.values()), remarks)
    remarks.note_lines("A check that is null or empty checks nothing", list(dict.fromkeys(nulls)))


def _of_record(column: Column, value: Any) -> Any:
    if column.key == "outcome" and isinstance(value, str):
        return value.strip().lower()
    return _as_typed(value, (0, column.key)) if column.key in (*CHECKS, "turns") else value


def _as_typed(value: Any, key: KeyPath) -> Any:
    """A check keeps the text of its numbers."""
    if isinstance(value, dict):
        return {name: _as_typed(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_typed(item, (*key, index)) for index, item in enumerate(value)]
    if isinstance(value, Respelt) and role_of(key) in (Role.TEXT, Role.VALUE):
        return pair(value.text, float(value))
    return value


@cache
def _names_an_input(key: str) -> bool:
    return names_an_input([key])


def _column(header: str, line: int, remarks: Remarks) -> Column | None:
    try:
        return read_column(header, remarks)
    except ValueError as error:
        remarks.problem(str(error), line)
        return None


def _columns(table: Table, remarks: Remarks) -> dict[int, Column]:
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


def _fill(
    cases: dict[int, dict[str, Any]], column: Column, filled: dict[int, str], remarks: Remarks
) -> None:
    # Cells repeat down a column, and one that holds YAML is slow to read.
    distinct = list(dict.fromkeys(filled.values()))
    notation = Notation.of(distinct)
    values: dict[str, Any] = {}
    if column.key == "metadata" and column.inner:
        values = dict(zip(distinct, cells.as_metadata(distinct, notation), strict=True))
    for line, cell in filled.items():
        try:
            if cell not in values:
                values[cell] = _value(column, cell, notation)
        except ValueError as error:
            remarks.problem(f"{column.header}: {error}", line)
        else:
            _put(cases[line], column, deepcopy(values[cell]), line, remarks)


def _value(column: Column, cell: str, notation: Notation) -> Any:
    if column.key in CHECKS:
        check = cells.as_check(cell, column.operators, notation)
        if column.inner or (cell.startswith("{") and _holds_paths(check)):
            return check
        return {"$": check}
    match column.key:
        case "input":
            return cell
        case "outcome":
            return cell.lower()
        case "weight":
            return cells.as_number(cell, notation)
        case "tags":
            return cells.as_tags(cell)
        case "consistent":
            return cells.as_yes_or_no(cell)
        case _:
            return cells.as_yaml(cell, (column.key,))


def _holds_paths(check: Any) -> bool:
    return is_mapping(check) and not check.keys() & Check.model_fields.keys()


def _is_blank(column: Column, value: Any) -> bool:
    """An export writes null, NaN or "" where its table had a blank cell."""
    if column.key == "input" or (column.key in CHECKS and not column.inner and value == ""):
        return False
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _under(operators: tuple[str, ...], value: Any) -> Any:
    return {operators[0]: _under(operators[1:], value)} if operators else value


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
    """Both mappings as one. Raises ValueError rather than let a value replace another."""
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
