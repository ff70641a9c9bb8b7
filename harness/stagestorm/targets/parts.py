"""Puts faults around a stage, or around a part deep inside one of `stagestorm.stages`.

A wrapper may serve two stages or two tiers, and must stay the one object, with one budget and one
set of breakers. So a call carries its place with it, and only the place that was named is faulted.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stagestorm.errors import suggest
from stagestorm.stages import RetryStage
from stagestorm.stages._wrapper import Wrapper, run_part
from stagestorm.targets.references import BadCode

Runner = Callable[[Any], Awaitable[Any]]
Watcher = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]


@dataclass(eq=False)
class _Place:
    wrapper: Wrapper | None
    faults: Watcher | None = None
    """Makes each call, with the faults that are active."""
    inside: dict[str, "_Place"] = field(default_factory=dict)
    """Only the parts that lead to a fault, or to a watcher."""
    watcher: Watcher | None = None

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
        return self._place(*self._route(path))

    def innermost(self, stage: str) -> list[str]:
        """The paths of the parts of a stage that have no parts. A plain stage is its own."""
        return list(_innermost(stage, self._runners[stage]))

    def has_parts(self, stage: str) -> bool:
        return _wrapper_of(self._runners[stage]) is not None

    def watch(self, path: str, watcher: Watcher) -> None:
        """Have `watcher` make each call there, with its faults."""
        self.at(path).watcher = watcher

    def _place(self, stage: str, parts: list[str]) -> _Place:
        place = self._stages.setdefault(stage, _Place(_wrapper_of(self._runners[stage])))
        for name in parts:
            assert place.wrapper
            place = place.inside.setdefault(name, _Place(_wrapper_of(place.wrapper.parts[name])))
        return place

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
        # It is never the retry that breaks, but what it calls.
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

    def around(self, stage: str, runner: Runner) -> Runner:
        return partial(_enter, self._stages[stage], runner) if stage in self._stages else runner


def _innermost(path: str, runner: Any) -> Iterator[str]:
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


async def _enter_part(wrapper: Wrapper, name: str, runner: Runner, ctx: Any) -> Any:
    here = _HERE.get()
    place = here.inside.get(name) if here and here.wrapper is wrapper else None
    return await _enter(place, runner, ctx)


async def _enter(place: _Place | None, runner: Runner, ctx: Any) -> Any:
    outer = _HERE.get()
    _HERE.set(place)
    try:
        call: Callable[[], Awaitable[Any]] = partial(runner, ctx)
        if place and place.faults:
            call = partial(place.faults, call)
        return await (place.watcher(call) if place and place.watcher else call())
    finally:
        # Not `reset`, which raises if the garbage collector ends this in another context.
        _HERE.set(outer)
