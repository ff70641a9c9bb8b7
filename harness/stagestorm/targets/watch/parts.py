"""Records each call of each plain stage, and of each innermost part of the others."""

import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from stagestorm.record.events import PART_KNOWN, PART_RAN
from stagestorm.targets.base import CURRENT
from stagestorm.targets.observer import Observer
from stagestorm.targets.parts import Places


def record_parts(specs: Sequence[Any], places: Places, observer: Observer) -> None:
    needs = {spec.name: tuple(spec.dependencies) for spec in specs}
    for spec in specs:
        kind = getattr(spec, "kind", None)
        facts = {
            "stage": spec.name,
            "kind": getattr(kind, "value", kind),
            "inner": places.has_parts(spec.name),
            "last": not any(spec.name in needed for needed in needs.values()),
        }
        upstream = _upstream(spec.name, needs)
        for path in places.innermost(spec.name):
            observer.lasted(PART_KNOWN, path, time.monotonic(), 0.0, None, facts)
            places.watch(path, partial(_recorded, observer, path, spec.name, upstream))


def _upstream(stage: str, needs: Mapping[str, Collection[str]]) -> set[str]:
    found, waiting = set[str](), list(needs[stage])
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += needs.get(name, ())
    return found


async def _recorded(
    observer: Observer,
    path: str,
    stage: str,
    upstream: set[str],
    call: Callable[[], Awaitable[Any]],
) -> Any:
    """A call has `found` something if it gave a list, and no stage before it had."""
    trace, began_at, output = CURRENT.get(), time.monotonic(), None
    try:
        output = await call()
        return output
    finally:
        if trace and trace.recorded and getattr(output, "status", None) != "skip":
            took_s, listed = time.monotonic() - began_at, _holds_a_list(output)
            data = {"ms": took_s * 1000, "found": listed and upstream.isdisjoint(trace.listed)}
            if listed:
                trace.listed.add(stage)
            observer.lasted(PART_RAN, path, began_at, took_s, trace.request, data)


def _holds_a_list(output: Any) -> bool:
    """Of anything but numbers: an embedding is computed, and never comes back empty."""
    data = getattr(output, "data", output)
    return isinstance(data, Mapping) and any(
        isinstance(value, list | tuple) and value and not isinstance(value[0], float)
        for value in data.values()
    )
