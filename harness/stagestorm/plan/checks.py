"""The checks that a case can make on a value in an answer."""

import re
from collections.abc import Callable, Iterator, Mapping, Set, Sized
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stagestorm.plan.as_typed import Typed, is_mapping, unpacked, value_of
from stagestorm.plan.fields import Model, Number, Text
from stagestorm.plan.plain_data import (
    ABSENT,
    SCALARS,
    StreamText,
    contents_of,
    is_object,
    may_hide_text,
    members_of,
    plain,
    show,
)

REQUEST_ID = "{request_id}"
_TAKE_TEXT = ("equals", "contains", "not_contains", "regex")


def filled(value: Any, request: int) -> Any:
    """A copy of plain data with `{request_id}` filled in. The target is free to change the copy."""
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
    """True compares the value with its baseline. False leaves it out of that comparison."""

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
        """For `consistent`, this checks only that the value is there. The grader compares it."""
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
        value = contents_of(value) if is_object(value) else value
        return (
            isinstance(value, Mapping)
            and {str(key) for key in value} == expected.keys()
            and all(_equal(item, expected[str(key)]) for key, item in value.items())
        )
    return isinstance(value, bool) == isinstance(expected, bool) and bool(value == expected)


def _as_text(item: Any) -> str:
    return item if isinstance(item, str) else show(item)


def _contains(value: Any, item: Any) -> bool:
    if isinstance(value, str):
        return _as_text(item) in value
    if isinstance(value, list | tuple | Set | Mapping):
        either = item if isinstance(item, str) else Typed.of(_as_text(item), item)
        return any(_equal(member, either) for member in value)
    return False


def _lacks(value: Any, item: Any) -> bool:
    """Searches at every depth. Otherwise a path that stops short of the text would always pass."""
    if isinstance(value, str):
        return _as_text(item) not in _whole_text(value)
    # Null, a number or an object that hides its content is no proof that the text is absent.
    if isinstance(value, Real | None) or may_hide_text(value):
        return False
    # An embedding is thousands of numbers, and none of them holds a text.
    skipped = {int, float} if isinstance(value_of(item), str) else set()
    # The values are kept so that their ids are not used again.
    waiting, seen = [value], {id(value): value}
    while waiting:
        members = members_of(waiting.pop())
        for member in () if set(map(type, members)) <= skipped else members:
            if id(member) not in seen:
                seen[id(member)] = member
                if _matches(data := plain(member), item):
                    return False
                if type(data) not in SCALARS and not isinstance(data, str | Real):
                    waiting.append(data)
    return True


def _whole_text(text: str) -> str:
    return text + text.closing_text if isinstance(text, StreamText) else text


def _matches(data: Any, item: Any) -> bool:
    if isinstance(data, str):
        return _as_text(item) in _whole_text(data) and not _is_another_id(data, item)
    return (isinstance(data, Real) or not is_object(data)) and _equal(data, item)


def _is_another_id(text: str, item: Any) -> bool:
    """Whether the text is the same id with more digits, as doc-10 is to doc-1."""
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
    "contains": lambda value, items: all(_contains(value, item) for item in items),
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
