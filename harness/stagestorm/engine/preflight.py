"""All that can be found wrong with a plan without starting Ray or any service."""

import asyncio
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from stagestorm.engine.dependencies import stand_in_env, stand_in_routes
from stagestorm.errors import Problem, SetupError
from stagestorm.fleet.probe import import_problems, probe
from stagestorm.load.generators import start_generators
from stagestorm.outbound.guard import guarding_plan
from stagestorm.plan.draft import Draft
from stagestorm.plan.expectations import condition_problems
from stagestorm.plan.loader import InvalidPlan, LoadedPlan, PlanSource, load_plan
from stagestorm.plan.options import Override
from stagestorm.processes.supervisor import Supervisor
from stagestorm.worker.cases import CaseGenerator, generate_cases, write_case_store

# A closed loop has no count of requests to go by. After this many, the cases are used again.
_MAX_GENERATED_FOR_USERS = 10_000


@dataclass(frozen=True)
class Runnable:
    loaded: LoadedPlan
    casebook: Path
    source: PlanSource


async def load(
    supervisor: Supervisor,
    source: PlanSource,
    overrides: Sequence[Override],
    allowed_hosts: Collection[str],
) -> Runnable:
    """If the plan is invalid, its code is tried too, so that every problem is reported at once."""
    try:
        loaded = await asyncio.to_thread(load_plan, source, overrides, allowed_hosts)
    except InvalidPlan as invalid:
        if invalid.draft is None:
            raise SetupError(*invalid.problems) from None  # Importing might call that host.
        problems = [*invalid.problems, *await import_problems(invalid.draft)]
        raise SetupError(*invalid.draft.explain(problems)) from None
    cases, casebook = loaded.draft.cases, supervisor.scratch / f"cases-{uuid.uuid4().hex}"
    assert cases
    if cases.generator:
        with explained(loaded.draft), loaded.draft.secrets.following(supervisor.learned):
            loaded = await _with_generated(supervisor, loaded, cases.generator, casebook)
    else:
        write_case_store(casebook, cases.raw)
    return Runnable(loaded, casebook, source)


async def _with_generated(
    supervisor: Supervisor, loaded: LoadedPlan, generator: str, casebook: Path
) -> LoadedPlan:
    plan, draft = loaded.plan, loaded.draft
    most = (loaded.outline.scheduled or _MAX_GENERATED_FOR_USERS) + plan.probes
    kind = plan.target.kind
    order = CaseGenerator(generator, draft.search_paths, plan.seed, most, kind, str(casebook))
    try:
        async with guarding_plan(supervisor, draft) as guard, guard.before_load():
            facts = await generate_cases(supervisor, order, await guard.open())
    except SetupError as error:
        early = "a generator runs before the dependencies are up, so none can take its calls."
        raise SetupError(*error.problems, *[Problem(early, ("cases",))] * error.outbound) from None
    if problems := list(condition_problems(plan, facts.tags)):
        raise SetupError(*problems)
    return replace(loaded, cases=facts)


@dataclass(frozen=True)
class Tried:
    built: bool
    warnings: list[Problem]


async def try_code(supervisor: Supervisor, runnable: Runnable) -> Tried:
    """Import the plan's code. Build the target too, unless that needs something started."""
    loaded = runnable.loaded
    plan, draft = loaded.plan, loaded.draft
    simulated = plan.endpoint and plan.endpoint.simulator
    build = not (plan.services or plan.dependencies or plan.before_run or simulated)
    with explained(draft), draft.secrets.following(supervisor.learned):
        if not plan.load.locustfile:
            return Tried(
                build, draft.explain(await probe(draft, runnable.casebook if build else None))
            )
        warnings = await probe(draft)
        env = stand_in_env(plan, port := supervisor.reserve_port())
        host = f"http://127.0.0.1:{port}" if plan.load.service else plan.load.host
        async with (
            guarding_plan(supervisor, draft) as guard,
            guard.before_load(),
            start_generators(supervisor, loaded) as generators,
        ):
            env |= await guard.open(stand_in_routes(plan, port))
            await generators.prepare_locustfile(env, host, rehearsal=True)
        return Tried(True, draft.explain(warnings))


@contextmanager
def explained(draft: Draft) -> Iterator[None]:
    """Problems raised inside get their file and line, and lose their secrets."""
    try:
        yield
    except SetupError as error:
        raise SetupError(*draft.explain(error.problems)) from None
