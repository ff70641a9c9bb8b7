"""What the text of a cell stands for. Each function raises ValueError for text it cannot read."""

import json
import re
from contextlib import suppress
from typing import Any

from stagestorm.errors import KeyPath, SetupError
from stagestorm.plan.as_typed import pair
from stagestorm.plan.document import parse_yaml
from stagestorm.plan.files.numbers import Notation
from stagestorm.plan.files.remarks import quote

_LITERALS = {"true": True, "false": False, "null": None}
_POINT = Notation(point=True)
_YES_OR_NO = {
    **dict.fromkeys(("true", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "no", "n", "0"), False),
}
# The colon keeps `{request_id}` text.
_OPERATORS = re.compile(r"""\{\s*["']?[\w.$\[\]-]+["']?\s*:""")
# 007 and +4930123 are order numbers and telephone numbers, and 12e4 is a hash.
_CODE = re.compile(r"0\d|\+|\d+[eE]\d")


def as_yaml(cell: str, key: KeyPath) -> Any:
    """`key` is where in a case it belongs."""
    # Most such cells are JSON, which is read a hundred times faster.
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(cell), list) and all(isinstance(i, str) for i in listed):
            return listed
    try:
        document = parse_yaml(cell, None, ("cases", 0, *key))
        if document.problems:
            raise SetupError(*document.problems)
    except SetupError as error:
        raise ValueError(f"{quote(cell)} {error.problems[0].message}") from None
    return document.data


def as_number(cell: str, notation: Notation) -> float:
    if (number := notation.read(cell)) is None:
        raise ValueError(f"{quote(cell)} is not a number.")
    return number


def as_yes_or_no(cell: str) -> bool:
    if cell.lower() not in _YES_OR_NO:
        raise ValueError(f"{quote(cell)} is neither true nor false.")
    return _YES_OR_NO[cell.lower()]


def as_tags(cell: str) -> Any:
    return as_yaml(cell, ("tags",)) if cell.startswith("[") else re.findall(r"[^\s,;|]+", cell)


def as_metadata(cells: list[str], notation: Notation) -> list[Any]:
    """A column has one type, so that the postcode 90210 stays text beside 02134."""
    values = []
    for cell in cells:
        try:
            readings = _readings(cell, notation)
        except ValueError:
            return list(cells)
        if len(readings) == 1:
            return list(cells)
        values.append(readings[1])
    return values


def as_check(cell: str, operators: tuple[str, ...], notation: Notation) -> Any:
    """The check in a cell, whose header ends in `operators`, as in ("length", "gte")."""
    if not operators:
        if _OPERATORS.match(cell):
            return as_yaml(cell, ("expect", "$"))
        return as_check(cell, ("equals",), notation)
    match operators[0]:
        case "equals":
            readings = _readings(cell, notation)
            return cell if len(readings) == 1 else {"one_of": readings}
        case "length" if operators[1:] in ((), ("equals",)) and not _OPERATORS.match(cell):
            return {"length": as_number(cell, notation)}
        case "length":
            return {"length": as_check(cell, operators[1:], notation)}
        case name:
            return {name: _operand(name, cell, notation)}


def _operand(operator: str, cell: str, notation: Notation) -> Any:
    match operator:
        case "gt" | "gte" | "lt" | "lte":
            return as_number(cell, notation)
        case "not_empty":
            return as_yes_or_no(cell)
        case "one_of":
            options = _texts(cell) or filter(None, map(str.strip, re.split(r"[|,;]", cell)))
            return [reading for option in options for reading in _readings(option, notation)]
        case "contains":
            return _texts(cell) or [_text_or_item(cell)]
        case "not_contains":
            return _texts(cell) or [_text_or_item(cell), *_readings(cell, _POINT)[2:]]
        case _:
            return cell


def _text_or_item(cell: str) -> Any:
    """In a list, 42 is the number too."""
    readings = _readings(cell, _POINT)
    return cell if len(readings) == 1 else pair(cell, readings[1])


def _texts(cell: str) -> list[str] | None:
    """The items of `["a", "b"]`. `[1]` and `[ERROR]` are text that an answer may well hold."""
    if not (cell.startswith("[") and cell.endswith("]") and re.search("[,\"'“]", cell)):
        return None
    with suppress(ValueError, RecursionError):
        if all(isinstance(item, str) for item in json.loads(cell)):
            return list(json.loads(cell))
    raise ValueError(
        f'{quote(cell)} could be a list or text. Put each item in double quotes: ["a", "b"].'
    )


def _readings(cell: str, notation: Notation) -> list[Any]:
    """The text itself, and then the other values that it spells."""
    if cell.lower() in _LITERALS:
        return [cell, _LITERALS[cell.lower()]]
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return [cell, json.loads(cell)]
    number = None if _CODE.match(cell) else notation.read(cell)
    if number is None:
        return [cell]
    # It is the spreadsheet that wrote 0,5. The target would write 0.5.
    return [cell, number, str(number)] if "," in cell else [cell, number]
