"""What an object in an answer holds."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

_COLLECTIONS = (list, tuple, set, frozenset, deque, dict)
_SCALARS = {str, int, float, bool, type(None)}


def attributes_of(value: Any) -> dict[str, Any]:
    """Its public attributes, those behind a property too.

    With none, its own text is the better guide. With no such text either, the private ones are.
    """
    kind: Any = type(value)
    names = _stored(value)
    if all(name.startswith("_") for name in names):
        return _read(value, names) if kind.__repr__ is object.__repr__ else {}
    shown = [
        name[1:] if name[:1] == "_" and _is_property(kind, name[1:]) else name for name in names
    ]
    public = _read(value, [name for name in shown if not name.startswith("_")])
    if not any(name.startswith("_") for name in shown):
        return public
    stored = list(_read(value, names).values())
    computed = {name: _content(one, stored) for name, one in _properties(value).items()}
    return {name: one for name, one in computed.items() if one is not None} | public


def _content(given: Any, stored: list[Any]) -> Any:
    """None for a computed number, which may be an age, and for a computed object."""
    if not isinstance(given, _COLLECTIONS):
        return given if isinstance(given, str) else None
    if any(given is one for one in stored):
        return given
    if not all(isinstance(member, str) for member in _members(given)):
        return None
    # A list made from a set is in another order in each process.
    may_be_a_sets = any(isinstance(one, set | frozenset) for one in stored)
    return sorted(given) if may_be_a_sets and isinstance(given, list | tuple) else given


def behind_properties(value: Any) -> list[Any]:
    """The texts and the stored objects that its properties give, alone or in a collection.

    An object that a property makes is left out, as it may lead to new ones without end.
    """
    names = _stored(value)
    if not any(name.startswith("_") for name in names):
        return []
    stored = {id(one): one for one in _read(value, names).values()}
    # Taken before a property runs, as it may add what it makes to a cache.
    sizes = [(one, len(one)) for one in stored.values() if isinstance(one, _COLLECTIONS)]
    found: list[Any] = []
    unknown: list[Any] = []
    for given in _properties(value).values():
        if isinstance(given, str) or id(given) in stored or _is_flat(given):
            found.append(given)
        elif isinstance(given, _COLLECTIONS):
            unknown += [*given, *given.values()] if isinstance(given, dict) else given
        elif type(given) not in _SCALARS:
            unknown.append(given)
    if not unknown:
        return found
    known = {*stored}.union(*(map(id, islice(_members(one), size)) for one, size in sizes))
    return found + [one for one in unknown if isinstance(one, str) or id(one) in known]


def _is_flat(value: Any) -> bool:
    return isinstance(value, _COLLECTIONS) and set(map(type, _members(value))) <= _SCALARS


def _members(collection: Any) -> Iterable[Any]:
    members: Iterable[Any] = collection.values() if isinstance(collection, dict) else collection
    return members


def _stored(value: Any) -> list[str]:
    if isinstance(value, type | ModuleType):
        return []
    slots = (getattr(base, "__slots__", ()) for base in type(value).__mro__)
    stored = [
        *getattr(value, "__dict__", ()),
        *(getattr(value, "__pydantic_extra__", None) or ()),
        *(name for some in slots for name in ([some] if isinstance(some, str) else some)),
    ]
    return [name for name in stored if not name.startswith("__")]


def _properties(value: Any) -> dict[str, Any]:
    kind = type(value)
    return _read(
        value, [name for name in dir(kind) if name[:1] != "_" and _is_property(kind, name)]
    )


def _read(value: Any, names: list[str]) -> dict[str, Any]:
    """A property may raise, as when what it stands for is not ready."""
    found = {}
    for name in names:
        with suppress(Exception):
            found[name] = getattr(value, name)
    return found


def _is_property(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), property)
