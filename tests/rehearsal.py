"""Serves a ready plan's cases in this process, as an actor would, with no Ray and no schedule."""

import asyncio
import time

from stagestorm.plan.cases import Case
from stagestorm.plan.loader import load_plan
from stagestorm.plan.options import overrides_of
from stagestorm.processes.wire import Request
from stagestorm.targets.base import ServerRoute
from stagestorm.targets.observer import Observer
from stagestorm.worker.build import build_target, import_code
from stagestorm.worker.executor import Executor
from stagestorm.worker.grading import Grader


def rehearse(name, overrides=None, *, cases=None, fault=None, together=True):
    """The replies to the cases with these indexes, by default each once, while `fault` is on."""
    loaded = load_plan(name, overrides_of(overrides or {}))
    return asyncio.run(_serve(loaded, cases, fault, together))


async def _serve(loaded, indexes, fault, together):
    plan, secrets = loaded.plan, loaded.draft.secrets
    cases = [Case.model_validate(case) for case in loaded.draft.cases.raw]
    code, problems, unsure = import_code(loaded.plan, [])
    assert problems + unsure == []
    building = build_target(plan, cases, code, Observer(0, secrets), ServerRoute())
    async with building as (target, switches):
        executor = Executor(plan, cases, target, Grader(plan, code.get(("check",)), secrets))
        replies = []
        if fault:
            assert fault in {f.name for f in plan.faults if f.family == "stage" and not f.inert}
            switches.switch(fault, on=True)
        for request, case in enumerate(indexes or range(len(cases))):
            replies.append(reply := asyncio.get_running_loop().create_future())
            executor.submit(Request(request, case, time.monotonic()), reply.set_result)
            if not together:
                await reply
        replies = await asyncio.gather(*replies)
        switches.all_off()
    return replies
