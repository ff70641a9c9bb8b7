"""A value with its shape kept and its contents gone."""

import copy
import dataclasses
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

_HAVE_AN_EMPTY = (bool, str, bytes, bytearray, int, float, list, set, frozenset)


def emptied(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The original is left as it was: it may be in a cache. What has no empty form is None.

    `within` are the ids of the values that hold this one.
    """
    if id(value) in within:
        return None
    within = (*within, id(value))
    if isinstance(value, Enum):
        return value
    if kind := next((kind for kind in _HAVE_AN_EMPTY if isinstance(value, kind)), None):
        return kind()
    if isinstance(value, Mapping):
        return {key: emptied(item, within) for key, item in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(emptied(item, within) for item in value)
    if inspect.iscoroutine(value):
        return _when_done(value)
    if isinstance(value, AsyncIterator):
        return _no_items()
    if isinstance(value, Iterator):
        return iter(())
    with suppress(Exception):
        return _array(value) if hasattr(value, "ndim") else _record(value, within)
    return None


def _array(value: Any) -> Any:
    return value[:0] if value.ndim else type(value)()


def _record(value: Any, within: tuple[int, ...]) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = [name for name in vars(value) if not name.startswith("_")]
    if not names or (blank := copy.copy(value)) is value:
        return None
    for name in names:
        # Past the guard of a frozen dataclass or model.
        object.__setattr__(blank, name, emptied(getattr(value, name), within))
    return blank


async def _when_done(work: Awaitable[Any]) -> Any:
    return emptied(await work)


async def _no_items() -> AsyncIterator[Any]:
    nothing: tuple[Any, ...] = ()
    for item in nothing:
        yield item
