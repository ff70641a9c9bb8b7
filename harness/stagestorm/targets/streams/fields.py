"""Reads an event in one way, be it JSON data or an SDK's object."""

import io
import itertools
from collections.abc import AsyncIterator, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

from stagestorm.plan.attributes import attributes_of

Fields = Mapping[str, Any]

_NOT_STREAMS = (io.IOBase, itertools.count, itertools.cycle, itertools.repeat)


def fields_of(value: Any) -> Fields:
    """Empty for what has none."""
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if value is None or isinstance(value, str | list | int | float):
        return {}
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else {}
    stored = getattr(value, "__dict__", None)
    if not stored or next(iter(stored)).startswith("_"):
        return attributes_of(value)
    return {**stored, **(getattr(value, "__pydantic_extra__", None) or {})}


def at(value: Any, *keys: str) -> Any:
    """None if there is nothing at that path."""
    for key in keys:
        value = fields_of(value).get(key)
    return value


def items_of(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else ()


def text_of(value: Any) -> str:
    """Empty for what is not text."""
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        value = value.value
    return value if isinstance(value, str) else ""


def is_stream(value: Any) -> bool:
    """An iterator that has an end, and is not a file."""
    kind: Any = type(value)
    return _is_stream_type(kind)


@lru_cache(1024)
def _is_stream_type(kind: type) -> bool:
    return issubclass(kind, Iterator | AsyncIterator) and not issubclass(kind, _NOT_STREAMS)
