"""Imports the code that a plan names, and builds a target that is ready for requests."""

import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import stageflow

from stagestorm.errors import KeyPath, Problem, SetupError
from stagestorm.faults.stage.calls import find_callee
from stagestorm.faults.switches import Switchboard, arm_faults
from stagestorm.plan.cases import Case
from stagestorm.plan.model import Plan
from stagestorm.targets.base import HARNESS, OWNER, OpenTarget, ServerRoute, TargetContext
from stagestorm.targets.calling import (
    as_async,
    blame,
    check_named,
    mismatch,
    named_factories,
    takes,
)
from stagestorm.targets.observer import Observer, watch_breakers
from stagestorm.targets.parts import Places
from stagestorm.targets.references import ASSERTS_ARE_OFF, BadCode, resolve
from stagestorm.worker.watch import LoopWatch, OvertimeWatch

Code = dict[KeyPath, Any]
"""What each reference names, by its key in the plan."""

_CASE_READING_LIMIT_S = 0.5
# The arguments that each hook is called with, by its section.
_HOOKS = {"check": ("input", "output"), "before_run": (), "metrics": ("rows",)}


def references(plan: Mapping[str, Any]) -> Iterator[tuple[KeyPath, str]]:
    """From a plan's raw data, which need not be valid."""
    found: dict[KeyPath, Any] = {(key,): plan.get(key) for key in ("check", "before_run")}
    if isinstance(target := plan.get("target"), dict):
        keys = ("pipeline", "function", "interceptors")
        found = {("target", key): target.get(key) for key in keys} | found
    if isinstance(metrics := plan.get("metrics"), dict):
        found |= {("metrics", name): reference for name, reference in metrics.items()}
    if isinstance(faults := plan.get("faults"), list):
        for index, fault in enumerate(faults):
            if isinstance(fault, dict) and str(fault.get("type")).startswith("stage_"):
                found |= {("faults", index, key): fault.get(key) for key in ("call", "error")}
    for key, reference in found.items():
        if isinstance(reference, str) and all(reference.rpartition(":")):
            yield key, reference
    yield from ((key, named["factory"]) for key, named in _named_factories(plan).items())


def _named_factories(plan: Mapping[str, Any]) -> dict[KeyPath, dict[str, Any]]:
    target = plan.get("target")
    args = target.get("args") if isinstance(target, dict) else None
    return {(*key, "factory"): named for key, named in named_factories(args)}


class ImportedCode(NamedTuple):
    code: Code
    problems: list[Problem]
    unsure: list[Problem]
    """Failures that may be due only to the plan's dependencies not being up."""


def import_code(
    plan: Mapping[str, Any],
    search_paths: Sequence[str],
    before_check: Callable[[str], object] = lambda reference: None,
) -> ImportedCode:
    """Reports every failure at once. `before_check` runs after the target is imported."""
    imported, factories = ImportedCode({}, [], []), _named_factories(plan)
    for key, reference in sorted(references(plan), key=lambda found: _grades_answers(found[0])):
        if key == ("check",):
            before_check(reference)
        try:
            find = find_callee if (key[0], key[-1]) == ("faults", "call") else resolve
            imported.code[key] = find(reference, search_paths)
            if key in factories:
                check_named(factories[key], imported.code[key])
            elif (parameters := _HOOKS.get(str(key[0]))) is not None:
                _check_hook(reference, imported.code[key], parameters)
        except BadCode as error:
            (imported.problems if error.certain else imported.unsure).append(
                Problem(str(error), key)
            )
    return imported


def _grades_answers(key: KeyPath) -> bool:
    return key[0] in ("check", "metrics")


def _check_hook(reference: str, hook: Any, parameters: Sequence[str]) -> None:
    if not callable(hook):
        raise BadCode(f"{reference} is a {type(hook).__name__}, not a function.")
    if "output" in parameters and sys.flags.optimize:
        raise BadCode(ASSERTS_ARE_OFF)
    extra: dict[str, Any] = {}
    if "input" in parameters and takes(hook, "metadata"):
        extra["metadata"] = {}
    if "rows" in parameters and takes(hook, "events"):
        extra["events"] = None
    if reason := mismatch(hook, *parameters, **extra):
        raise BadCode(f"{reference} is called with ({', '.join(parameters)}), but: {reason}.")


async def before_run(code: Code) -> None:
    if hook := code.get(key := ("before_run",)):
        with blame(key, "it failed"):
            await as_async(hook)()


class BuiltTarget(NamedTuple):
    target: OpenTarget
    faults: Switchboard
    """The faults that act inside this actor, all switched off."""


@asynccontextmanager
async def build_target(
    plan: Plan, cases: Sequence[Case], code: Code, observer: Observer, route: ServerRoute
) -> AsyncIterator[BuiltTarget]:
    """Raises SetupError. A factory that is a context manager is closed on the way out."""
    kind = plan.target.kind
    async with AsyncExitStack() as stack:
        watch = LoopWatch(observer, kind.code_name)
        if kind.runs_in_actors:
            # Before the target is built, so that the background tasks it starts are timed too.
            stack.enter_context(watch.timing_tasks())
            OWNER.set(kind.code_name)
        with blame(("target", kind.plan_key)):
            context = TargetContext(plan, code, route, observer)
            target = await stack.enter_async_context(kind.open(context))
            if not isinstance(target, OpenTarget):
                raise BadCode(f"its open() gives a {type(target).__name__}, not an OpenTarget.")
            problems = [*target.problems(plan, _first_cases(cases)), *_misplaced_checks(plan)]
        OWNER.set(HARNESS)
        places = target.places or Places({})
        if kind.runs_in_actors and not kind.has_stages:
            target = OvertimeWatch(target, kind.code_name, observer)
        try:
            faults = stack.enter_context(arm_faults(plan, code, places))
        except SetupError as error:
            problems += error.problems
        if problems:
            raise SetupError(*problems)
        # As the default sink, it also gets the events of a pipeline that a function runs itself.
        if not isinstance(own := stageflow.get_event_sink(), stageflow.NoOpEventSink):
            observer.downstream = own
        stageflow.set_event_sink(observer)
        watch_breakers()
        if kind.runs_in_actors:
            stack.enter_context(watch.watching())
        yield BuiltTarget(target, faults)


def _first_cases(cases: Sequence[Case]) -> Iterator[tuple[int, Case]]:
    """As many as can be read quickly."""
    until = time.process_time() + _CASE_READING_LIMIT_S
    return takewhile(lambda _: time.process_time() < until, enumerate(cases))


def _misplaced_checks(plan: Plan) -> Iterator[Problem]:
    for path, check in plan.target.degraded_when.items():
        if check.consistent is not None:
            key = ("target", "degraded_when", path)
            yield Problem("`consistent` belongs under a case's expect.", key)
