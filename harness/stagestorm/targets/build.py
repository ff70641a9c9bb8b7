"""Turns the code that a plan names into a target that is ready for requests."""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import takewhile
from typing import NamedTuple

import stageflow

from stagestorm.errors import Problem, SetupError
from stagestorm.faults.stage.effects import Effect, arm_stage_faults
from stagestorm.plan.cases import Case
from stagestorm.plan.model import Plan
from stagestorm.targets.base import HARNESS, OWNER, OpenTarget, ServerRoute, TargetContext
from stagestorm.targets.breaker_watch import watch_breakers
from stagestorm.targets.calling import as_async, blame
from stagestorm.targets.code import Code
from stagestorm.targets.observer import Observer
from stagestorm.targets.parts import Places
from stagestorm.targets.watch.loop import LoopWatch
from stagestorm.targets.watch.overtime import OvertimeWatch

_READING_CASES_S = 0.5


class Built(NamedTuple):
    target: OpenTarget
    faults: dict[str, Effect]
    """Its stage faults by name, all off."""


@asynccontextmanager
async def build_target(
    plan: Plan, cases: Sequence[Case], code: Code, observer: Observer, route: ServerRoute
) -> AsyncIterator[Built]:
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
            target: OpenTarget = await stack.enter_async_context(kind.open(context))
        OWNER.set(HARNESS)
        problems = [*target.problems(plan, _first_cases(cases)), *_misplaced_checks(plan)]
        places = target.places or Places({})
        if kind.runs_in_actors and not kind.has_stages:
            target = OvertimeWatch(target, kind.code_name, observer)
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
        if kind.runs_in_actors:
            stack.enter_context(watch.watching())
        yield Built(target, faults)


async def before_run(code: Code) -> None:
    if hook := code.get(key := ("before_run",)):
        with blame(key, "it failed"):
            await as_async(hook)()


def _first_cases(cases: Sequence[Case]) -> Iterator[tuple[int, Case]]:
    until = time.process_time() + _READING_CASES_S
    return takewhile(lambda _: time.process_time() < until, enumerate(cases))


def _misplaced_checks(plan: Plan) -> Iterator[Problem]:
    for path, check in plan.target.degraded_when.items():
        if check.consistent is not None:
            key = ("target", "degraded_when", path)
            yield Problem("`consistent` belongs under a case's expect.", key)
