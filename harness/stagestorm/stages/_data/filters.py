"""Refuses a metadata filter that would be rejected, or would quietly match the wrong things."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from stageflow import StageContext, StageKind, StageOutput

from stagestorm.stages._data.source import Source, reader, require_count
from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import require

_ORDER = ("$gt", "$gte", "$lt", "$lte")
_MEMBERSHIP = ("$in", "$nin")
_OPERATORS = ("$eq", "$ne", *_MEMBERSHIP, *_ORDER)
_LOGIC = ("$and", "$or")
_TYPES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_ALIASES = {"equals": "$eq", "=": "$eq", "==": "$eq", "!=": "$ne"}
_ALIASES |= dict(zip((">", ">=", "<", "<="), _ORDER, strict=True))
_DEEPEST = 16
_LARGEST_INT = 2**63 - 1

_Filter = dict[str, Any]


class _InvalidError(Exception):
    def __init__(self, code: str, path: str, problem: str, hint: str) -> None:
        message = f"{code} at {path}: {problem}. {hint}"
        self.output = failure(message, code=code, hint=hint, path=path)


class FilterValidationStage:
    """Checks a filter in the style of Chroma and MongoDB against the fields that there are.

        validate = FilterValidationStage({"topic": str, "year": int}, source="plan.where")

    The output's `filter` has one operator to a mapping, as Chroma wants, so a range such as
    `{"year": {"$gte": 2020, "$lt": 2024}}` becomes an `$and`. No filter, or `{}`, gives None.
    A failure's message begins with its code, because a pipeline's caller gets only the message.

    Args:
        fields: The type of each field: `str`, `int`, `float` or `bool`.
        source: Where the filter is: a mapping, or the same as JSON text.
        max_values: The most values that one filter may compare with.
    """

    name = "filter"
    kind = StageKind.GUARD

    def __init__(
        self, fields: Mapping[str, type], *, source: Source, max_values: int = 200
    ) -> None:
        require(isinstance(fields, Mapping) and bool(fields), "fields", fields, "a dict of types")
        for name, kind in fields.items():
            is_name = isinstance(name, str) and name[:1] not in ("", "$")
            require(is_name, "fields", name, "keyed by names that do not begin with $")
            require(kind in tuple(_TYPES), f"fields[{name!r}]", kind, "str, int, float or bool")
        require_count("max_values", max_values)
        self._fields = dict(fields)
        self._read = reader(source)
        self._max_values = max_values

    async def execute(self, ctx: StageContext) -> StageOutput:
        given = self._read(ctx)
        try:
            given = _parsed(given) if isinstance(given, str) else given
            if given is None or (isinstance(given, Mapping) and not given):
                return StageOutput.ok(filter=None)
            reading = _Reading(self._fields, self._max_values)
            return StageOutput.ok(filter=reading.filter(given, "filter", depth=0))
        except _InvalidError as invalid:
            return invalid.output


class _Reading:
    """One walk through one filter."""

    def __init__(self, fields: dict[str, type], max_values: int) -> None:
        self._fields = fields
        self._max_values = max_values
        self._values = 0

    def filter(self, node: object, path: str, depth: int) -> _Filter:
        if not (isinstance(node, Mapping) and node):
            raise _malformed(path, f"{_shown(node)} is not a mapping with a condition in it")
        if depth > _DEEPEST:
            problem = f"it is nested over {_DEEPEST} deep"
            raise _InvalidError("filter_too_large", path, problem, "Flatten it.")
        clauses: list[_Filter] = []
        for key, value in node.items():
            if key in _LOGIC:
                clauses.append(self._logic(key, value, f"{path}.{key}", depth))
            elif key in self._fields:
                clauses += self._conditions(key, value, f"{path}.{key}")
            elif str(key).lower() in ("and", "or") or str(key).startswith("$"):
                raise _unknown("operator", key, _LOGIC, path)
            else:
                raise _unknown("field", key, self._fields, path)
        _require_room(clauses, path)
        return _combined("$and", clauses)

    def _logic(self, operator: str, terms: object, path: str, depth: int) -> _Filter:
        if not (isinstance(terms, list | tuple) and terms):
            raise _malformed(path, f"{_shown(terms)} is not a list of filters")
        read = [self.filter(term, f"{path}.{at}", depth + 1) for at, term in enumerate(terms)]
        return _combined(operator, read)

    def _conditions(self, field: str, stated: object, path: str) -> Iterator[_Filter]:
        conditions = stated if isinstance(stated, Mapping) else {"$eq": stated}
        if not conditions:
            raise _malformed(path, "it has no condition")
        kind = self._fields[field]
        for operator, operand in conditions.items():
            if operator not in _OPERATORS:
                raise _unknown("operator", operator, _OPERATORS, path)
            if operator in _ORDER and kind not in (int, float):
                problem = f"{operator} compares numbers, and this field is {_TYPES[kind]}"
                raise _InvalidError("filter_value_invalid", path, problem, "Use $eq or $in.")
            if operator not in _MEMBERSHIP:
                yield {field: {operator: self._value(kind, operand, path)}}
            elif isinstance(operand, list | tuple) and operand:
                yield {field: {operator: [self._value(kind, one, path) for one in operand]}}
            else:
                problem = f"{operator} has {_shown(operand)}"
                hint = "Give it a list of one value or more."
                raise _InvalidError("filter_value_invalid", path, problem, hint)

    def _value(self, kind: type, value: object, path: str) -> object:
        self._values += 1
        if self._values > self._max_values:
            problem = f"it has over {self._max_values:,} values"
            raise _InvalidError("filter_too_large", path, problem, "Split the query.")
        if (converted := _converted(kind, value)) is None:
            problem, hint = f"{_shown(value)} is not of its type", f"Use {_TYPES[kind]}."
            raise _InvalidError("filter_value_invalid", path, problem, hint)
        return converted


def _converted(kind: type, value: object) -> object:
    """The value as the field's own type, since Chroma refuses a list that mixes 1 and 1.5."""
    if kind in (str, bool):
        return value if isinstance(value, kind) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if kind is float and isinstance(value, float):
        return value
    return kind(value) if value == int(value) and abs(value) <= _LARGEST_INT else None


def _require_room(clauses: list[_Filter], path: str) -> None:
    """The two ends of a range may be in one mapping, or as Chroma has them, apart in an `$and`."""
    bounds = list(_bounds(clauses))
    for field, low, least in (bound for bound in bounds if bound[1] in ("$gt", "$gte")):
        for _, high, most in (b for b in bounds if b[0] == field and b[1] in ("$lt", "$lte")):
            if least > most or (least == most and (low, high) != ("$gte", "$lte")):
                problem = f"no {field} is both {low} {least} and {high} {most}"
                hint = "Swap or widen the bounds."
                raise _InvalidError("filter_range_empty", path, problem, hint)


def _bounds(clauses: list[_Filter]) -> Iterator[tuple[str, str, Any]]:
    """The field, operator and value of each condition that has to hold."""
    for [(key, inner)] in map(dict.items, clauses):
        if key == "$and":
            yield from _bounds(inner)
        elif key != "$or":
            yield from ((key, operator, value) for operator, value in inner.items())


def _combined(operator: str, clauses: list[_Filter]) -> _Filter:
    return clauses[0] if len(clauses) == 1 else {operator: clauses}


def _parsed(text: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise _malformed("filter", f"it is not JSON ({error})") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        if key in mapping:
            raise _malformed("filter", f"{_shown(key)} is given twice, and one would be lost")
        mapping[key] = value
    return mapping


def _malformed(path: str, problem: str) -> _InvalidError:
    hint = 'Write it as {"field": {"$eq": value}}, and join several with $and or $or.'
    return _InvalidError("filter_malformed", path, problem, hint)


def _unknown(what: str, name: object, known: Iterable[str], path: str) -> _InvalidError:
    choices, word = list(known), str(name)[:100].lower()
    meant = (_ALIASES.get(word.lstrip("$")), f"${word}", *get_close_matches(word, choices, 1, 0.75))
    near = next((choice for choice in meant if choice in choices), None)
    hint = f"Did you mean {near}?" if near else f"Use one of {', '.join(choices)}."
    return _InvalidError(f"filter_{what}_unknown", path, f"there is no {what} {_shown(name)}", hint)


def _shown(value: object) -> str:
    if isinstance(value, str):
        return repr(value[:60]) + "…" * (len(value) > 60)
    is_short = isinstance(value, float | None) or (isinstance(value, int) and abs(value) < 10**30)
    is_empty = isinstance(value, list | dict) and not value
    return repr(value) if is_short or is_empty else f"a value of type {type(value).__name__}"
