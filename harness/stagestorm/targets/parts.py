"""Intercepts the calls of a stage, or of a part inside one, to add faults or to record them.

One wrapper from `stagestorm.stages` may serve two stages or tiers, and they must still share its
budget and breakers. So it is not copied: a context variable says which place a call came through.
"""

import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stagestorm.errors import suggest
from stagestorm.record.events import PART_KNOWN, PART_RAN
from stagestorm.stages import RetryStage
from stagestorm.stages._wrapper import Wrapper, run_part
from stagestorm.targets.base import CURRENT
from stagestorm.targets.observer import Observer
from stagestorm.targets.references import BadCode

StageFunction = Callable[[Any], Awaitable[Any]]
CallWrapper = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]


@dataclass(eq=False)
class _Place:
    wrapper: Wrapper | None
    faults: CallWrapper | None = None
    """Makes each call, with the faults that are active."""
    inside: dict[str, "_Place"] = field(default_factory=dict)
    """Only the parts that lead to a fault, or to a recorder."""
    recorder: CallWrapper | None = None

    def walk(self) -> Iterator["_Place"]:
        yield self
        for place in self.inside.values():
            yield from place.walk()


_HERE: ContextVar[_Place | None] = ContextVar("stagestorm_place", default=None)


class Places:
    """A pipeline's stages and parts. Set the hooks `at` each, and then have them `installed`."""

    def __init__(self, runners: Mapping[str, Any]) -> None:
        self._runners = runners
        self._stages: dict[str, _Place] = {}

    def check(self, path: str) -> None:
        """Raises BadCode if there is no such stage or part."""
        self._route(path)

    def at(self, path: str) -> _Place:
        """Raises BadCode. Calls there are intercepted from now on."""
        stage, parts = self._route(path)
        place = self._stages.setdefault(stage, _Place(_wrapper_of(self._runners[stage])))
        for name in parts:
            assert place.wrapper
            place = place.inside.setdefault(name, _Place(_wrapper_of(place.wrapper.parts[name])))
        return place

    def record(self, specs: Sequence[Any], observer: Observer) -> None:
        """Records each call of each plain stage, and of each innermost part of the others."""
        needs = {spec.name: tuple(spec.dependencies) for spec in specs}
        for spec in specs:
            kind = getattr(spec, "kind", None)
            facts = {
                "stage": spec.name,
                "kind": getattr(kind, "value", kind),
                "inner": _wrapper_of(self._runners[spec.name]) is not None,
                "last": not any(spec.name in needed for needed in needs.values()),
            }
            upstream = _upstream(spec.name, needs)
            for path in _innermost(spec.name, self._runners[spec.name]):
                observer.lasted(PART_KNOWN, path, time.monotonic(), 0.0, None, facts)
                self.at(path).recorder = partial(_recorded, observer, path, spec.name, upstream)

    def _route(self, path: str) -> tuple[str, list[str]]:
        # A stage's own name may have dots in it.
        stages = [name for name in self._runners if f"{path}.".startswith(f"{name}.")]
        if not stages:
            first = path.partition(".")[0]
            raise BadCode(f"the pipeline has no stage '{first}'. {suggest(first, self._runners)}")
        stage = reached = max(stages, key=len)
        wrapper, parts = _wrapper_of(self._runners[stage]), []
        for name in path[len(stage) :].split(".")[1:]:
            while isinstance(wrapper, RetryStage) and name not in wrapper.parts:
                wrapper = _wrapper_of(wrapper.parts["attempt"])
                parts.append("attempt")
            if wrapper is None:
                raise BadCode(
                    f"{reached} has no parts. Aim at {reached} itself, or at a function inside it "
                    "with call: module:name."
                )
            if name not in wrapper.parts:
                raise BadCode(f"{reached} has no part '{name}'. {suggest(name, wrapper.parts)}")
            wrapper, reached = _wrapper_of(wrapper.parts[name]), f"{reached}.{name}"
            parts.append(name)
        # A fault goes on what a retry calls, never on the retry itself.
        while isinstance(wrapper, RetryStage):
            wrapper = _wrapper_of(wrapper.parts["attempt"])
            parts.append("attempt")
        return stage, parts

    @contextmanager
    def installed(self) -> Iterator[None]:
        replaced = {
            (id(place.wrapper), name): (place.wrapper, name, place.wrapper.parts[name])
            for stage in self._stages.values()
            for place in stage.walk()
            if place.wrapper
            for name in place.inside
        }
        for wrapper, name, part in replaced.values():
            wrapper.parts[name] = partial(_enter_part, wrapper, name, partial(run_part, part))
        try:
            yield
        finally:
            for wrapper, name, part in replaced.values():
                wrapper.parts[name] = part

    def around(self, stage: str, runner: StageFunction) -> StageFunction:
        return partial(_enter, self._stages[stage], runner) if stage in self._stages else runner


def _innermost(path: str, runner: Any) -> Iterator[str]:
    """The paths of the parts that have no parts. For a plain stage, that is its own path."""
    if (wrapper := _wrapper_of(runner)) is None:
        yield path
        return
    for name, part in wrapper.parts.items():
        yield from _innermost(path if isinstance(wrapper, RetryStage) else f"{path}.{name}", part)


def _wrapper_of(runner: Any) -> Wrapper | None:
    """Stageflow hides a stage instance in a default argument of the function that runs it."""
    by_stageflow = str(getattr(runner, "__module__", "")).startswith("stageflow.")
    hidden = (getattr(runner, "__defaults__", None) or ()) if by_stageflow else ()
    candidates = (runner, getattr(runner, "__self__", None), *hidden)
    return next((found for found in candidates if isinstance(found, Wrapper)), None)


async def _enter_part(wrapper: Wrapper, name: str, runner: StageFunction, ctx: Any) -> Any:
    here = _HERE.get()
    place = here.inside.get(name) if here and here.wrapper is wrapper else None
    return await _enter(place, runner, ctx)


async def _enter(place: _Place | None, runner: StageFunction, ctx: Any) -> Any:
    outer = _HERE.get()
    _HERE.set(place)
    try:
        call: Callable[[], Awaitable[Any]] = partial(runner, ctx)
        if place and place.faults:
            call = partial(place.faults, call)
        return await (place.recorder(call) if place and place.recorder else call())
    finally:
        # Not `reset`, which raises if the garbage collector ends this in another context.
        _HERE.set(outer)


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
    """A list of floats does not count: an embedding is computed, and never comes back empty."""
    data = getattr(output, "data", output)
    return isinstance(data, Mapping) and any(
        isinstance(value, list | tuple) and value and not isinstance(value[0], float)
        for value in data.values()
    )
