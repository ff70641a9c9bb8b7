"""An answer as JSON data: safe from later changes, and the same in every process."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any, NamedTuple

from stagestorm.plan.attributes import attributes_of
from stagestorm.plan.checks import ABSENT, plain
from stagestorm.targets.streams.fields import is_stream

UNREAD = "(an iterator that was not read)"
"""The same as nothing, not even itself."""

_SCALARS = {str, int, float, bool, type(None)}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Difference(NamedTuple):
    path: str
    alone: Any
    now: Any


def snapshot(value: Any, within: tuple[int, ...] = ()) -> Any:
    """`within` are the ids of the values that hold this one."""
    if type(value) in _SCALARS:
        return value
    if id(value) in within:
        return "(a value that holds itself)"
    within = (*within, id(value))
    value = _unwrapped(value)
    if value is None or isinstance(value, str | int | float):
        return json.loads(json.dumps(value))
    if isinstance(value, Mapping):
        return {_without_address(str(key)): snapshot(item, within) for key, item in value.items()}
    if isinstance(value, Set):
        # A set's order differs from one process to the next.
        items = (snapshot(item, within) for item in value)
        return sorted(items, key=lambda item: json.dumps(item, sort_keys=True))
    if isinstance(value, list | tuple | deque):
        return [snapshot(item, within) for item in value]
    if is_stream(value):
        return UNREAD
    if fields := attributes_of(value):
        return {name: snapshot(item, within) for name, item in fields.items()}
    return _without_address(repr(value))


def _unwrapped(value: Any) -> Any:
    """The data of types whose own text would leave some of it out."""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, BaseException):
        return repr(value)
    if hasattr(type(value), "_asdict"):
        return value._asdict()
    if type(value).__name__ == "Series" and hasattr(value, "items"):
        return list(value.items())
    if hasattr(type(value), "tolist"):
        return value.tolist()
    return value.to_dict() if type(value).__name__ == "DataFrame" else plain(value)


def _without_address(text: str) -> str:
    return _ADDRESS.sub("", text)


def renumbered(data: Any, old: int, new: int) -> Any:
    """The snapshot of request `old`, as request `new` should have it."""
    if isinstance(data, str):
        return data.replace(str(old), str(new))
    if isinstance(data, dict):
        return {renumbered(key, old, new): renumbered(v, old, new) for key, v in data.items()}
    if isinstance(data, list):
        return [renumbered(item, old, new) for item in data]
    return new if data == old else data


def differences(alone: Any, now: Any, path: str, ignored: Collection[str]) -> Iterator[Difference]:
    """Between two snapshots, in the order of the first. Paths are dotted; the whole is ''."""
    if path in ignored:
        return
    if type(alone) is type(now) and isinstance(alone, dict | list):
        left, right = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (alone, now))
        for key in left | right:
            below = f"{path}.{key}" if path else str(key)
            yield from differences(left.get(key, ABSENT), right.get(key, ABSENT), below, ignored)
    elif not _same(alone, now):
        yield Difference(path, alone, now)


def _same(alone: Any, now: Any) -> bool:
    """True is not 1, and NaN is NaN."""
    if isinstance(alone, bool) != isinstance(now, bool) or alone == UNREAD:
        return False
    return bool(alone == now or (alone != alone and now != now))
