"""The base of every plan model, and the value types that they share."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainValidator

from stagestorm.units import Rate, parse_bytes, parse_duration_s, parse_per_s, parse_rate

T = TypeVar("T")


class InvalidValue(Exception):
    """Raised on reading a value that failed validation. Its own problem is reported already."""


def until_invalid(problems: Iterable[T]) -> Iterator[T]:
    """Runs a rule until it reads an invalid value, so that one mistake causes no other errors."""
    with suppress(InvalidValue):
        yield from problems


class Model(BaseModel):
    """Frozen, and strict about keys. A field named `start_s` is `start` in a plan.

    Data that fails validation still gives a model, so that other rules can check the rest of it.
    That model lacks the invalid values, and reading one raises `InvalidValue`.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.removesuffix("_per_s").removesuffix("_s"),
    )

    is_valid: ClassVar[bool] = True
    """If False, values may be absent, and the model's own validators may not hold."""

    @property
    def given(self) -> set[str]:
        """The keys that the plan has here, with valid values or not."""
        fields = type(self).model_fields
        return {
            str(fields[name].alias) if name in fields else name for name in self.model_fields_set
        }

    @property
    def given_not_null(self) -> set[str]:
        """Like `given`, but an optional key that is null counts as left out."""
        nulls = {name for name, value in vars(self).items() if value is None}
        return self.given - {type(self).model_fields[name].alias for name in nulls}

    def if_valid(self, name: str) -> Any:
        """The value of an attribute, or None if it is invalid."""
        with suppress(InvalidValue):
            return getattr(self, name)
        return None

    def without(self, *names: str) -> Self:
        """A copy that is not valid, in which these fields are invalid."""
        copy = self.model_copy(update={"is_valid": False})
        copy.model_fields_set.discard("is_valid")
        for name in names:
            vars(copy).pop(name, None)
        return copy

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in type(self).model_fields:
                raise InvalidValue(name)
            return super().__getattr__(name)


def _above_zero(value: float) -> float:
    if value <= 0:
        raise ValueError("must be more than zero.")
    return value


def _at_least_a_megabyte(size_bytes: float) -> float:
    if size_bytes < 1e6:
        raise ValueError("must be at least 1MB.")
    return size_bytes


def _name(value: object) -> str:
    text = str(value)
    if (
        not isinstance(value, str | int)
        or not text
        or not all(c.isalnum() or c in "_-." for c in text)
    ):
        raise ValueError(f"{value!r} is not a name. Use letters, digits, '-', '_' and '.'.")
    return text


def _reference(value: str) -> str:
    module, _, attribute = value.rpartition(":")
    if not module or not all(part.isidentifier() for part in attribute.split(".")):
        raise ValueError(f"{value!r} does not name code. Write module:name or file.py:name.")
    return value


def _text(value: object) -> object:
    """YAML makes a number of `port: 80` whether or not one was meant."""
    return json.dumps(value) if isinstance(value, int | float) else value


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding. Write one like utf-8 or cp1251.") from None
    return name


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {json.dumps(value)}.")
    return value


Text = Annotated[str, BeforeValidator(_text)]
Encoding = Annotated[Text, AfterValidator(_encoding)]
Whole = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Seconds = Annotated[float, BeforeValidator(parse_duration_s)]
PositiveSeconds = Annotated[Seconds, AfterValidator(_above_zero)]
PerSecond = Annotated[float, BeforeValidator(parse_per_s), AfterValidator(_above_zero)]
RateOrMultiple = Annotated[Rate, PlainValidator(parse_rate)]
MemoryBytes = Annotated[float, BeforeValidator(parse_bytes), AfterValidator(_at_least_a_megabyte)]
Name = Annotated[str, BeforeValidator(_name)]
Reference = Annotated[str, AfterValidator(_reference)]
