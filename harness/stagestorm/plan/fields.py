"""The base of every plan model, and the value types that they share."""

import json
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainValidator

from stagestorm.units import Rate, parse_duration_s, parse_per_s, parse_rate


class Model(BaseModel):
    """Frozen, and strict about keys. A field named `start_s` is `start` in a plan."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.removesuffix("_per_s").removesuffix("_s"),
    )


def _above_zero(value: float) -> float:
    if value <= 0:
        raise ValueError("must be more than zero.")
    return value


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
Name = Annotated[str, BeforeValidator(_name)]
Reference = Annotated[str, AfterValidator(_reference)]
