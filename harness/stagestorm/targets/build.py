"""Turns the code that a plan names into a target that is ready for requests."""

import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import stageflow
from stageflow import BaseInterceptor, Pipeline
from stageflow.pipeline.builder import PipelineBuilder

from stagestorm.errors import KeyPath, Problem, SetupError, suggest
from stagestorm.faults.stage.effects import Effect, arm_stage_faults
from stagestorm.judge.grammar import parse_clause
from stagestorm.plan.cases import Case
from stagestorm.plan.model import Plan
from stagestorm.plan.plain_data import path_parts
from stagestorm.targets.base import Route, Target
from stagestorm.targets.breaker_watch import watch_breakers
from stagestorm.targets.calling import as_async, mismatch
from stagestorm.targets.code import Code
from stagestorm.targets.factories import Factories, blame
from stagestorm.targets.function import PIPELINE_TYPES, FunctionTarget, extras_for
from stagestorm.targets.owner import HARNESS, OWNER, code_name
from stagestorm.targets.parts import Places
from stagestorm.targets.pipeline import PipelineTarget
from stagestorm.targets.references import BadCode
from stagestorm.targets.remote import open_remote
from stagestorm.targets.trace import Observer
from stagestorm.targets.watch.loop import LoopWatch
from stagestorm.targets.watch.overtime import OvertimeWatch

_PIPELINE, _FUNCTION = ("target", "pipeline"), ("target", "function")
_INTERCEPTORS = ("target", "interceptors")
_READING_CASES_S = 0.5


class Built(NamedTuple):
    target: Target
    faults: dict[str, Effect]
    """Its stage faults by name, all off."""


@asynccontextmanager
async def build_target(
    plan: Plan, cases: Sequence[Case], code: Code, observer: Observer, route: Route
) -> AsyncIterator[Built]:
    """Raises SetupError. A factory that is a context manager is closed on the way out."""
    async with AsyncExitStack() as stack:
        factories, places = Factories(code, stack), Places({})
        name = code_name(plan)
        watch = LoopWatch(observer, name)
        if not plan.endpoint:
            # Before it is built, for the sake of the background tasks that its factory starts.
            stack.enter_context(watch.timing_tasks())
            OWNER.set(name)
        target: Target
        problems: list[Problem] = []
        if _PIPELINE in code:
            target = pipeline = await _pipeline(plan, code, observer, factories)
            places = pipeline.places
            if plan.target.record_parts:
                pipeline.record_parts()
        elif plan.endpoint:
            target = await stack.enter_async_context(open_remote(plan.target, route))
        else:
            with blame(_FUNCTION):
                function, args = await _function(code[_FUNCTION], plan.target.args, factories)
            problems += _unreached(cases, extras_for(function, args))
            target = FunctionTarget(function, args, plan.target.stream)
            target = OvertimeWatch(target, name, observer)
        OWNER.set(HARNESS)
        problems += [*_unknown_stages(plan, cases, target), *_misplaced_checks(plan)]
        try:
            faults = stack.enter_context(arm_stage_faults(plan, code, places))
        except SetupError as error:
            problems += error.problems
        if problems:
            raise SetupError(*problems)
        # The default sink, so that a function that runs a pipeline inside is heard too.
        if not isinstance(own := stageflow.get_event_sink(), stageflow.NoOpEventSink):
            observer.downstream = own
        stageflow.set_event_sink(observer)
        watch_breakers()
        if not plan.endpoint:
            stack.enter_context(watch.watching())
        yield Built(target, faults)


async def before_run(code: Code) -> None:
    if hook := code.get(key := ("before_run",)):
        with blame(key, "it failed"):
            await as_async(hook)()


async def _pipeline(
    plan: Plan, code: Code, observer: Observer, factories: Factories
) -> PipelineTarget:
    with blame(_PIPELINE):
        built = code[_PIPELINE]
        if callable(built) and not isinstance(built, PIPELINE_TYPES):
            built = await factories.call(built, plan.target.args)
        elif plan.target.args and isinstance(built, PIPELINE_TYPES):
            raise BadCode("it is already built, so it cannot take target.args. Name a factory.")
        if not isinstance(built, PIPELINE_TYPES):
            raise BadCode(
                f"it gives a {type(built).__name__}, not a Stageflow Pipeline or built graph. "
                "For a function that answers requests, use target.function."
            )
    interceptors = None
    if _INTERCEPTORS in code:
        with blame(_INTERCEPTORS):
            if not isinstance(built, Pipeline):
                raise BadCode("a built graph has its own interceptors. Pass these to its build().")
            interceptors = await _interceptors(code[_INTERCEPTORS], factories)
    with blame(_PIPELINE):
        graph = built.build() if isinstance(built, PipelineBuilder) else built
        return PipelineTarget(graph, observer, plan.target.stream, interceptors)


async def _interceptors(named: Any, factories: Factories) -> list[BaseInterceptor]:
    listed = await factories.call(named, {}) if callable(named) else named
    if not isinstance(listed, list | tuple):
        raise BadCode(f"it gives a {type(listed).__name__}, not a list of interceptors.")
    for item in listed:
        if isinstance(item, type) or not hasattr(item, "before"):
            raise BadCode(f"it lists {item!r}, which is not an instance of an interceptor.")
    return list(listed)


async def _function(
    named: Any, args: dict[str, Any], factories: Factories
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """What takes an input is the target, and gets `args` on each call. Else it is a factory."""
    if isinstance(named, PIPELINE_TYPES):
        raise BadCode("it is a pipeline. Name it under target.pipeline.")
    if not callable(named):
        raise BadCode(f"it is a {type(named).__name__}, not a function.")
    if not (reason := cannot_serve(named, args)):
        return named, await factories.arguments(args)
    if not mismatch(named, **args):
        made = await factories.call(named, args)
        if isinstance(made, PIPELINE_TYPES):
            raise BadCode("it builds a pipeline. Name it under target.pipeline.")
        if callable(made) and not (reason := cannot_serve(made, {})):
            return made, {}
    raise BadCode(f"it must take the case's input as its first argument, but: {reason}.")


def cannot_serve(function: Callable[..., Any], args: dict[str, Any]) -> str | None:
    return mismatch(function, "input", **args, **dict.fromkeys(extras_for(function, args)))


def _unreached(cases: Sequence[Case], taken: Collection[str]) -> Iterator[Problem]:
    """Metadata is not among them: it may be for the check, or a file's column for people."""
    dropped = {"messages", "extensions"}.difference(taken)
    for index, case in _read_quickly(cases) if dropped else ():
        for name in sorted(name for name in dropped if getattr(case, name)):
            dropped.remove(name)
            message = (
                f"would never reach the target, whose function has no parameter named {name}. "
                f"Add one after the input, or take {name} out of the cases."
            )
            yield Problem(message, ("cases", index, name))


def _read_quickly(cases: Sequence[Case]) -> Iterator[tuple[int, Case]]:
    until = time.process_time() + _READING_CASES_S
    return takewhile(lambda _: time.process_time() < until, enumerate(cases))


def _misplaced_checks(plan: Plan) -> Iterator[Problem]:
    for path, check in plan.target.degraded_when.items():
        if check.consistent is not None:
            key = ("target", "degraded_when", path)
            yield Problem("`consistent` belongs under a case's expect.", key)


def _unknown_stages(plan: Plan, cases: Sequence[Case], target: Target) -> Iterator[Problem]:
    if not plan.target.pipeline:
        return
    for index, text in enumerate(plan.expect):
        stage = parse_clause(text).qualifiers.get("stage")
        if stage and stage not in target.stages:
            yield _no_such_stage(stage, target, ("expect", index))
    seen = set()
    for key, path in _paths(plan, cases):
        parts = path_parts(path)
        if not parts or parts[0] in seen:
            continue
        if not any(f"{'.'.join(parts)}.".startswith(f"{s}.") for s in target.stages):
            seen.add(parts[0])
            yield _no_such_stage(parts[0], target, key)


def _paths(plan: Plan, cases: Sequence[Case]) -> Iterator[tuple[KeyPath, str]]:
    """Of as many cases as can be read quickly. A bad path in a later one still fails its check."""
    yield from ((("target", "degraded_when", path), path) for path in plan.target.degraded_when)
    if plan.target.reply:
        yield ("target", "reply"), plan.target.reply
    for index, case in _read_quickly(cases):
        turns = ((("cases", index, "turns", n), turn) for n, turn in enumerate(case.turns))
        for key, turn in ((("cases", index), case), *turns):
            yield from (((*key, "expect", path), path) for path in turn.expect)
            yield from (((*key, "expect_degraded", p), p) for p in turn.expect_degraded or ())


def _no_such_stage(name: str, target: Target, key: KeyPath) -> Problem:
    return Problem(f"the pipeline has no stage '{name}'. {suggest(name, target.stages)}", key)
