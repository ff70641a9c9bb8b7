"""What a case expects of an answer: a path into it, and a check on what is found there."""

import json
import re
from collections import deque
from collections.abc import (
    Callable,
    ItemsView,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    Sized,
    ValuesView,
)
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from numbers import Real
from os import PathLike
from types import AsyncGeneratorType, GeneratorType
from typing import Annotated, Any, Self
from uuid import UUID

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stagestorm.plan.as_typed import Typed, is_mapping, unpacked, value_of
from stagestorm.plan.attributes import attributes_of, behind_properties
from stagestorm.plan.fields import Model, Number, Text

ABSENT = object()
REQUEST_ID = "{request_id}"
_TAKE_TEXT = ("equals", "contains", "not_contains", "regex")
_ALREADY_PLAIN = {str, dict, list, int, float, bool, type(None)}
_LISTS = (list, tuple, set, frozenset, deque, KeysView, ValuesView, ItemsView)


class StreamText(str):
    """The joined text of a stream."""

    last_words = ""
    """Other text that its end held. A client may show that too, so `not_contains` reads it."""


def filled(value: Any, request: int) -> Any:
    """A copy of plain data, which the target is free to change, with `{request_id}` filled in."""
    if isinstance(value, str):
        text = value.replace(REQUEST_ID, str(request))
        return Typed.of(text, filled(value.value, request)) if type(value) is Typed else text
    if isinstance(value, dict):
        return {key: filled(item, request) for key, item in value.items()}
    return [filled(item, request) for item in value] if isinstance(value, list) else value


def _as_list(value: Any) -> list[Any]:
    listed = value if isinstance(value, list) else [value]
    if value is None or not listed or "" in listed:
        raise ValueError("is empty, so it would check nothing.")
    for item in map(value_of, listed):
        if isinstance(item, dict) and item and item.keys() <= _OPERATORS.keys():
            raise ValueError(
                f"takes texts or items, not the check '{next(iter(item))}'. Give a list for "
                "several. To rule out a pattern, write regex: '(?s)\\A(?!.*PATTERN)'."
            )
    return listed


def _pattern(text: str) -> str:
    if not text:
        raise ValueError("is empty, so it would check nothing.")
    if "\b" in text:
        raise ValueError(
            "holds a backspace, which is what \\b is in double quotes. For a word boundary, use "
            "single quotes in YAML, and \\\\b in JSON or Python. For a backspace, write \\x08."
        )
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}.") from None
    return text


class Check(Model):
    """Every operator that is given must hold. A value that is not a mapping means `equals`."""

    equals: Any = None
    contains: Annotated[list[Any], BeforeValidator(_as_list)] = []
    not_contains: Annotated[list[Any], BeforeValidator(_as_list)] = []
    regex: Annotated[Text, AfterValidator(_pattern)] = ""
    one_of: list[Any] = Field([], min_length=1)
    not_empty: bool = True
    gt: Number = 0
    gte: Number = 0
    lt: Number = 0
    lte: Number = 0
    length: "Check" = Field(default=None)  # type: ignore[assignment]
    consistent: bool = Field(default=None)  # type: ignore[assignment]
    """True compares it with what the input got alone. False leaves it out of such a comparison."""

    @model_validator(mode="before")
    @classmethod
    def _plain_value_means_equals(cls, data: Any) -> Any:
        if data == {}:
            raise ValueError("checks nothing. To expect an empty mapping, write {equals: {}}.")
        operands: dict[str, Any] = unpacked(data if is_mapping(data) else {"equals": data})
        return {
            name: operand if name in _TAKE_TEXT else value_of(operand)
            for name, operand in operands.items()
        }

    @model_validator(mode="after")
    def _length_is_not_compared(self) -> Self:
        if self.length is not None and self.length.consistent is not None:
            raise ValueError("has `consistent` under length. Put it beside length.")
        return self

    def checks_anything(self) -> bool:
        return self.consistent is not False or len(self.model_fields_set) > 1

    def holds(self, value: Any) -> bool:
        """Of `consistent`, only that there is something to compare."""
        if value is ABSENT:
            return not self.checks_anything()
        value = plain(value)
        return all(operator(value, operand) for operator, operand in self._operations)

    def for_request(self, request: int) -> "Check":
        if not self._is_per_request:
            return self
        given = {name: filled(getattr(self, name), request) for name in self.model_fields_set}
        return Check.model_validate(given)

    @cached_property
    def _operations(self) -> list[tuple[Callable[[Any, Any], bool], Any]]:
        names = self.model_fields_set & _OPERATORS.keys()
        return [(_OPERATORS[name], getattr(self, name)) for name in names]

    @cached_property
    def _is_per_request(self) -> bool:
        return REQUEST_ID in str(self)

    def __str__(self) -> str:
        return " and ".join(self._phrases())

    def _phrases(self) -> Iterator[str]:
        for name in _OPERATORS:
            if name not in self.model_fields_set:
                continue
            operand = getattr(self, name)
            if name == "not_empty":
                yield "is not empty" if operand else "is empty"
            elif name == "length":
                yield f"has a length that {operand}"
            elif name in ("contains", "not_contains"):
                yield f"{_WORDS[name]} {', '.join(map(show, operand))}"
            else:
                yield f"{_WORDS[name]} {show(operand)}"
        if self.consistent:
            yield "is as it was alone"


def plain(value: Any) -> Any:
    """The value as a plan would write it, for the types that YAML cannot."""
    if type(value) in _ALREADY_PLAIN:
        return value
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    return value.tolist() if type(value).__module__ == "numpy" else value


def show(value: Any) -> str:
    """A value as JSON where it can be, so that "1" and 1 look different."""
    if value is ABSENT:
        return "nothing at that path"
    if isinstance(value, Typed) and not isinstance(value.value, str):
        return str(value)
    # The target's own __repr__ runs here, and may raise anything.
    with suppress(Exception):
        return json.dumps(plain(value), ensure_ascii=False, default=repr)
    with suppress(Exception):
        return repr(value)
    return f"a {type(value).__name__} that cannot be shown"


def _equal(value: Any, expected: Any) -> bool:
    """Python's equality, except that True is not 1 and a tuple is a list."""
    value = plain(value)
    if isinstance(expected, Typed):
        return (isinstance(value, str) and value == expected) or _equal(value, expected.value)
    if isinstance(expected, list):
        return (
            isinstance(value, list | tuple)
            and len(value) == len(expected)
            and all(map(_equal, value, expected))
        )
    if isinstance(expected, dict):
        return (
            isinstance(value, Mapping)
            and {str(key) for key in value} == expected.keys()
            and all(_equal(item, expected[str(key)]) for key, item in value.items())
        )
    return isinstance(value, bool) == isinstance(expected, bool) and bool(value == expected)


def _as_text(item: Any) -> str:
    return item if isinstance(item, str) else show(item)


def _has(value: Any, item: Any) -> bool | None:
    """None if `value` is not something that can contain: then neither operator holds."""
    if isinstance(value, str):
        return _as_text(item) in value
    if isinstance(value, (*_LISTS, Mapping)):
        either = item if isinstance(item, str) else Typed.of(_as_text(item), item)
        return any(_equal(member, either) for member in value)
    return None


def _lacks(value: Any, item: Any) -> bool:
    """All that it holds counts too, or a path that stops short of the text would always pass."""
    if isinstance(value, str):
        return not _has(_all_said(value), item)
    if _members(value) is None and not (_fields(value) or _is_address(value)):
        return False
    # The values are kept so that their ids are not used again.
    waiting, seen = [value], {id(value): value}
    while waiting:
        holder = waiting.pop()
        if holder is None or type(holder) in (str, int, float, bool):
            continue
        if (members := _members(holder)) is None:
            # In this order, as reading the fields may make a property store something new.
            members = [] if _is_address(holder) else behind_properties(holder)
            members += _fields(holder) or _own_text(holder, item)
        # An embedding is thousands of numbers, and none of them holds a text.
        if isinstance(value_of(item), str) and set(map(type, members)) <= {int, float}:
            continue
        for member in members:
            if id(member) not in seen:
                seen[id(member)] = member
                waiting.append(member := plain(member))
                if _shows(member, item):
                    return False
    return True


def _all_said(text: str) -> str:
    return text + text.last_words if isinstance(text, StreamText) else text


def _is_unread(value: Any) -> bool:
    if isinstance(value, GeneratorType):
        return value.gi_frame is not None
    return isinstance(value, AsyncGeneratorType) and value.ag_frame is not None


def _members(value: Any) -> list[Any] | None:
    if _is_unread(value):
        raise ValueError("it holds a generator that is private, or too deep to be read")
    if isinstance(value, _LISTS):
        return list(value)
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    if type(value).__name__ in ("DataFrame", "Series") and hasattr(value, "to_dict"):
        return [value.to_dict()]
    return None


def _fields(value: Any) -> list[Any]:
    fields = list(attributes_of(value).values())
    if isinstance(value, BaseException):
        try:
            fields.append(str(value))
        except Exception:
            fields += value.args
    return fields


def _is_address(value: Any) -> bool:
    """A path or a URL, whose own text is all that it holds. URLs have no common base class."""
    is_url = type(value).__name__.lower().endswith("url")
    return (is_url or isinstance(value, PathLike)) and not attributes_of(value)


def _own_text(value: Any, item: Any) -> list[str]:
    """Of a path or a URL, say. A text with a memory address says nothing of what is held."""
    is_a_times_digits = isinstance(value, time | timedelta) and not isinstance(value_of(item), str)
    if isinstance(value, str | Real) or is_a_times_digits:
        return []
    with suppress(Exception):
        return [] if " at 0x" in (text := str(value)) else [text]
    return []


def _shows(member: Any, item: Any) -> bool:
    if isinstance(member, str):
        return bool(_has(_all_said(member), item)) and not _is_another_id(member, item)
    return isinstance(member, Real | Mapping | list | tuple | None) and _equal(member, item)


def _is_another_id(text: str, item: Any) -> bool:
    """As doc-10 is to doc-1."""
    is_id = type(item) is str and item[-1].isdigit() and not item.isdigit()
    return is_id and text.startswith(item) and text[len(item) :].isdigit()


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, Sized) and not len(value))


def _numeric(compare: Callable[[float, float], bool]) -> Callable[[Any, float], bool]:
    return lambda value, bound: (
        isinstance(value, Real) and not isinstance(value, bool) and compare(float(value), bound)
    )


_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "equals": _equal,
    "contains": lambda value, items: all(_has(value, item) for item in items),
    "not_contains": lambda value, items: all(_lacks(value, item) for item in items),
    "regex": lambda value, pattern: isinstance(value, str) and bool(re.search(pattern, value)),
    "one_of": lambda value, options: any(_equal(value, option) for option in options),
    "not_empty": lambda value, wanted: _is_empty(value) != wanted,
    "gt": _numeric(float.__gt__),
    "gte": _numeric(float.__ge__),
    "lt": _numeric(float.__lt__),
    "lte": _numeric(float.__le__),
    "length": lambda value, check: isinstance(value, Sized) and check.holds(len(value)),
}
_WORDS = {
    "equals": "is",
    "contains": "contains",
    "not_contains": "does not contain",
    "regex": "matches",
    "one_of": "is one of",
    "gt": "is above",
    "gte": "is at least",
    "lt": "is below",
    "lte": "is at most",
}


@lru_cache(4096)
def path_parts(path: str) -> tuple[str, ...]:
    """`$.docs[0].id` and `docs.0.id` are both ("docs", "0", "id"); `$` is ()."""
    dotted = re.sub(r"\[(-?\d+)\]", r".\1", path)
    dotted = "" if dotted == "$" else dotted.removeprefix("$.").removeprefix(".")
    return tuple(dotted.split(".")) if dotted else ()


def lookup(value: Any, parts: Sequence[str]) -> Any:
    """What is at a path of keys, indexes and attributes, or ABSENT. A key may itself hold dots."""
    if not parts:
        return value
    owner, value, step = value, plain(value), parts[0]
    is_index = step.removeprefix("-").isdecimal()
    if isinstance(value, Mapping):
        for length in range(1, len(parts) + 1):
            key = ".".join(parts[:length])
            if key in value and (found := lookup(value[key], parts[length:])) is not ABSENT:
                return found
        return lookup(value[int(step)], parts[1:]) if is_index and int(step) in value else ABSENT
    if is_index:
        inside = isinstance(value, list | tuple) and -len(value) <= int(step) < len(value)
        return lookup(value[int(step)], parts[1:]) if inside else ABSENT
    # `title` of a string is a method, and would pass `not_empty`.
    found = getattr(owner, step, ABSENT)
    return ABSENT if found is ABSENT or callable(found) else lookup(found, parts[1:])
