"""The rule by which an answer becomes plain data. Paths, checks and messages all follow it.

`plain` turns a value into a scalar, a list, a set or a mapping. What it leaves unchanged is an
object, which stands for its `contents_of`. Both work on one level at a time, so that a check
reads only the part of an answer that its path leads to.
"""

import io
import itertools
import json
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from pathlib import PurePath
from types import AsyncGeneratorType, GeneratorType, ModuleType
from typing import Any
from uuid import UUID

from stagestorm.plan.as_typed import Typed

ABSENT = object()
"""What `lookup` returns if the answer has nothing at a path."""
UNREAD = "(an iterator that was not read)"
"""Stands for such an iterator in a snapshot. It equals nothing, not even itself."""
SCALARS = frozenset({str, int, float, bool, type(None)})

_ALREADY_PLAIN = SCALARS | {dict, list}
_PLAIN_BASES = (str, int, float, list, tuple, Mapping, Set, type(None))
_NUMBERS = (int, float, bool)
_COLLECTIONS = (list, tuple, set, frozenset, deque, dict)
_CONVERSIONS: list[tuple[Any, Callable[[Any], Any]]] = [
    ((deque, ValuesView), list),
    ((bytes, bytearray), lambda value: value.decode(errors="replace")),
    ((date, time), lambda value: value.isoformat()),
    ((UUID, PurePath), str),
    (Decimal, float),
    (timedelta, timedelta.total_seconds),
]
_NOT_STREAMS = (io.IOBase, itertools.count, itertools.cycle, itertools.repeat)
_PYDANTIC_EXTRA = "__pydantic_extra__"
_OWN_TEXT = "__str__"
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_SHOWN_OBJECTS = 100


class StreamText(str):
    """The joined text of a stream."""

    closing_text = ""
    """Other text that its last event held. A client may show it, so `not_contains` reads it."""


def plain(value: Any) -> Any:
    """The value as a plan would write it. Its members are not converted."""
    kind: Any = type(value)
    if kind in _ALREADY_PLAIN:
        return value
    convert = _conversion_for(kind)
    return convert(value) if convert else value


@lru_cache(1024)
def _conversion_for(kind: Any) -> Callable[[Any], Any] | None:
    if issubclass(kind, Enum):
        return lambda member: plain(member.value)
    if issubclass(kind, _PLAIN_BASES):
        return None
    for kinds, convert in _CONVERSIONS:
        if issubclass(kind, kinds):
            return convert
    # URL types have no common base class, and neither have arrays.
    if kind.__name__.lower().endswith("url") and kind.__str__ is not object.__str__:
        return lambda url: str(url) if is_opaque(url) else url
    if _is_pandas(kind, "Series"):
        return lambda series: list(series.items())
    if hasattr(kind, "tolist"):
        is_numpy = kind.__module__.startswith("numpy")
        return lambda array: array.tolist() if is_numpy or not stored_attributes(array) else array
    return None


def is_object(data: Any) -> bool:
    """Whether `plain` has no form for it."""
    return not isinstance(data, _PLAIN_BASES)


def contents_of(value: Any) -> dict[str, Any]:
    """An object's attributes, with the data or text that it keeps outside them."""
    if _is_pandas(type(value), "DataFrame"):
        return {"columns": list(value.columns)} | {str(name): one for name, one in value.items()}
    contents = attributes_of(value)
    if hasattr(type(value), "tolist"):
        contents["tolist"] = value.tolist()
    if isinstance(value, BaseException):
        contents["args"] = value.args
    if isinstance(value, BaseException) or is_opaque(value):
        texts = []
        for describe in (str, repr):
            with suppress(Exception):
                texts.append(_MEMORY_ADDRESS.sub("", describe(value)))
        contents[_OWN_TEXT] = " ".join(dict.fromkeys(texts))
    return contents


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's public attributes, and what its properties give of its private ones.

    If it has only private attributes, and no text of its own to describe them, they count too.
    """
    stored = stored_attributes(value)
    public = {name: one for name, one in stored.items() if not name.startswith("_")}
    if len(public) == len(stored):
        return public
    return _properties_of(value, stored) | (public or ({} if _has_own_repr(value) else stored))


def is_opaque(value: Any) -> bool:
    """Whether an object is known by its own text, because it has no attribute that counts."""
    names = stored_attributes(value)
    return all(name.startswith("_") for name in names) and (not names or _has_own_repr(value))


def may_hide_text(data: Any) -> bool:
    """Whether it is an object whose content may be out of reach."""
    is_readable = isinstance(data, BaseException) or _is_pandas(type(data), "DataFrame")
    return is_object(data) and not is_readable and is_opaque(data)


def stored_attributes(value: Any, *, private: bool = True) -> dict[str, Any]:
    """The attributes that an object stores. No property is run."""
    if isinstance(value, (type, ModuleType)):
        return {}
    kind: Any = type(value)
    stored = getattr(value, "__dict__", {})
    if slots := _slots(kind):
        stored = dict(stored)
        for name in slots:
            if (one := getattr(value, name, ABSENT)) is not ABSENT:
                stored[name] = one
        stored.update(stored.get(_PYDANTIC_EXTRA) or {})
    skipped = "__" if private else "_"
    return {name: one for name, one in stored.items() if not name.startswith(skipped)}


def _properties_of(value: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """What each public property gives, if that is text or something that the object stores.

    A computed number is left out, since it may be an age. So is a new object, since its own
    properties may make further ones without end.
    """
    kind: Any = type(value)
    found, held = {}, _HeldValues(stored)
    for name in _property_names(kind):
        try:
            given = getattr(value, name)
        except Exception:
            # What it stands for may not be ready.
            continue
        if f"_{name}" in stored or (given is not None and id(given) in held.attribute_ids):
            found[name] = given
        elif type(given) not in _NUMBERS and (kept := held.without_new_objects(given)) is not None:
            found[name] = kept
    return found


class _HeldValues:
    """What an object held before its properties ran. One may add what it makes to a cache."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.attribute_ids = set(map(id, stored.values()))
        self._sizes = [(one, len(one)) for one in stored.values() if isinstance(one, _COLLECTIONS)]

    @cached_property
    def _member_ids(self) -> set[int]:
        """Listed only when needed, since a collection may be large."""
        return {
            id(member)
            for one, size in self._sizes
            for member in itertools.islice(one.values() if isinstance(one, dict) else one, size)
        }

    def without_new_objects(self, item: Any) -> Any:
        """The item, with None for each object in it that was not held."""
        if isinstance(item, str) or type(item) in SCALARS or id(item) in self.attribute_ids:
            return item
        is_collection = isinstance(item, _COLLECTIONS)
        is_flat = is_collection and set(map(type, members_of(plain(item)))) <= SCALARS
        if not is_flat and id(item) in self._member_ids:
            return item
        if not is_collection:
            return None
        if isinstance(item, dict):
            return {key: self.without_new_objects(member) for key, member in item.items()}
        members = list(map(self.without_new_objects, item))
        # The order of a set, and so of a list made from one, differs between processes.
        is_unordered = isinstance(item, Set) or any(isinstance(one, Set) for one, _ in self._sizes)
        return sorted(members, key=str) if is_unordered else members


def _is_pandas(kind: type, class_name: str) -> bool:
    """Goes by the name, since pandas is too large for an actor to import."""
    return kind.__name__ == class_name and hasattr(kind, "items")


def _has_own_repr(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__repr__ is not object.__repr__


@lru_cache(1024)
def _slots(kind: type) -> list[str]:
    declared = (getattr(base, "__slots__", ()) for base in kind.__mro__)
    names = (name for some in declared for name in ([some] if isinstance(some, str) else some))
    return [name for name in names if name == _PYDANTIC_EXTRA or not name.startswith("__")]


@lru_cache(1024)
def _property_names(kind: type) -> list[str]:
    public = (name for name in dir(kind) if not name.startswith("_"))
    return [name for name in public if isinstance(getattr(kind, name, None), property)]


def is_stream(value: Any) -> bool:
    """Whether it is an iterator that has an end, and is not a file."""
    kind: Any = type(value)
    return _is_stream_type(kind)


@lru_cache(1024)
def _is_stream_type(kind: type) -> bool:
    return issubclass(kind, Iterator | AsyncIterator) and not issubclass(kind, _NOT_STREAMS)


def members_of(data: Any) -> list[Any]:
    """What a collection or an object directly holds. Raises ValueError for an unread iterator."""
    if isinstance(data, Mapping):
        return [*data, *data.values()]
    if not is_object(data):
        return list(data)
    if isinstance(data, GeneratorType | AsyncGeneratorType):
        is_unread = bool(data.gi_frame if isinstance(data, GeneratorType) else data.ag_frame)
    else:
        is_unread = is_stream(data)
    if is_unread:
        raise ValueError("it holds an iterator that is private, or too deep to be read")
    return list(contents_of(data).values())


def snapshot(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The whole value as JSON data, which is safe from later changes and alike in every process.

    `within` has the ids of the values that hold this one.
    """
    if type(value) in SCALARS:
        return value
    if id(value) in within:
        return "(a value that holds itself)"
    within = (*within, id(value))
    if isinstance(value, bytes | bytearray):
        # Unlike in `plain`, bytes that are not text must stay distinct.
        return value.decode(errors="backslashreplace")
    # A named tuple keeps its names, so that a case can leave one of its fields out.
    data = value._asdict() if hasattr(type(value), "_asdict") else plain(value)
    if is_object(data):
        if is_stream(data):
            return UNREAD
        if (data := contents_of(data)).keys() == {_OWN_TEXT}:
            return data[_OWN_TEXT]
    if isinstance(data, Mapping):
        return {_MEMORY_ADDRESS.sub("", str(k)): snapshot(v, within) for k, v in data.items()}
    if isinstance(data, Set):
        # A set's order differs between processes.
        items = (snapshot(item, within) for item in data)
        return sorted(items, key=lambda item: json.dumps(item, sort_keys=True))
    if isinstance(data, list | tuple):
        return [snapshot(item, within) for item in data]
    return json.loads(json.dumps(data))


def show(value: Any) -> str:
    """The value as JSON for a message, so that "1" and 1 look different."""
    if value is ABSENT:
        return "nothing at that path"
    if isinstance(value, Typed) and not isinstance(value.value, str):
        return str(value)
    objects = itertools.count()

    def as_json(item: Any) -> Any:
        if (data := plain(item)) is not item:
            return data
        if not is_object(item):
            return dict(item) if isinstance(item, Mapping) else list(item)
        # An object's own repr may hide a key on purpose. One without may lead to a whole store.
        if _has_own_repr(item) or next(objects) >= _MAX_SHOWN_OBJECTS:
            return repr(item)
        return attributes_of(item) or repr(item)

    # The target's own code runs here, and may raise anything.
    with suppress(Exception):
        return json.dumps(value, ensure_ascii=False, default=as_json)
    with suppress(Exception):
        return repr(value)
    return f"a {type(value).__name__} that cannot be shown"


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
    data, step = plain(value), parts[0]
    is_index = step.removeprefix("-").isdecimal()
    if isinstance(data, Mapping):
        for length in range(1, len(parts) + 1):
            key = ".".join(parts[:length])
            if key in data and (found := lookup(data[key], parts[length:])) is not ABSENT:
                return found
        return lookup(data[int(step)], parts[1:]) if is_index and int(step) in data else ABSENT
    if is_index:
        inside = isinstance(data, list | tuple) and -len(data) <= int(step) < len(data)
        return lookup(data[int(step)], parts[1:]) if inside else ABSENT
    # `title` of a string is a method, and would pass `not_empty`.
    found = getattr(value, step, ABSENT)
    return ABSENT if found is ABSENT or callable(found) else lookup(found, parts[1:])
