"""What runs inside an actor: load the user's code, build the target, serve until told to stop.

It knows nothing of Ray, so `check` runs the same code in a plain process.
"""

import asyncio
import faulthandler
import gc
import os
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop

from stagestorm.errors import SetupError
from stagestorm.faults.switches import Switchboard
from stagestorm.masking import Secrets
from stagestorm.plan.model import Plan
from stagestorm.processes.wire import (
    REPORT_EVERY_S,
    Channel,
    Control,
    Done,
    Hello,
    Link,
    Observations,
    Ready,
    Refused,
    Setup,
    Switch,
    connect,
)
from stagestorm.targets.base import ServerRoute
from stagestorm.targets.observer import Observer
from stagestorm.worker.assignment import Assignment
from stagestorm.worker.build import Code, before_run, build_target, import_code
from stagestorm.worker.callers import not_inherited, taking_requests
from stagestorm.worker.cases import CaseStore
from stagestorm.worker.consistent import obtain_baselines
from stagestorm.worker.direct import calling_directly
from stagestorm.worker.executor import Executor
from stagestorm.worker.grading import Grader

_CANCEL_WAIT_S = 1.0


def main(control_address: str) -> None:
    control: Channel[Control] = Channel(not_inherited(connect(control_address)), Control)
    control.send(Hello(os.getpid()))
    if not isinstance(setup := control.wait(), Setup):
        return
    assignment = Assignment.from_json(setup.json)
    assignment.move_in()
    faulthandler.enable()
    target = assignment.plan.get("target")
    plain = isinstance(target, dict) and target.get("event_loop") == "asyncio"
    loop = asyncio.SelectorEventLoop() if plain else uvloop.new_event_loop()
    link = Link(*loop.run_until_complete(asyncio.open_unix_connection(sock=control.socket)))
    # Collecting our heap and Ray's would be a pause that the target does not have in production.
    # What the target allocates from here on is collected as usual.
    gc.freeze()
    # Imported with the loop set but not running, so a module may ask for it or run its own.
    asyncio.set_event_loop(loop)
    with ExitStack() as stack:

        def before_check(check: str) -> None:
            stack.enter_context(calling_directly(assignment.direct, check, set(sys.modules)))

        code, problems, unsure = import_code(
            assignment.typed_plan, assignment.search_paths, before_check
        )
        asyncio.set_event_loop(loop)
        if assignment.task == "import" and not problems:
            link.send(Ready(warnings=unsure))
        elif problems or unsure:
            link.send(Refused(problems if assignment.task == "import" else problems + unsure))
        else:
            loop.run_until_complete(_work(assignment, code, link))
    with suppress(ConnectionError):
        loop.run_until_complete(link.flush())


async def _work(assignment: Assignment, code: Code, link: Link) -> None:
    plan, secrets = Plan.model_validate(assignment.plan), Secrets.of_run(assignment.secrets)
    observer, cases = Observer(assignment.actor, secrets), CaseStore(Path(assignment.casebook))
    route = ServerRoute(assignment.origin, assignment.proxy_port)
    try:
        if assignment.task == "serve" and assignment.actor == 0:
            await before_run(code)
        async with build_target(plan, cases, code, observer, route) as (target, faults):
            if assignment.task == "serve":
                baselines = None
                if assignment.consistent:
                    baselines = await obtain_baselines(assignment, plan, cases, target, link)
                grader = Grader(plan, code.get(("check",)), secrets, baselines)
                executor = Executor(plan, cases, target, grader)
                await _serve(assignment, executor, observer, faults, link)
    except SetupError as error:
        link.send(Refused(list(error.problems)))
        return
    except Exception:
        # Only closing the target is left to fail here, and that changes no answer.
        traceback.print_exc()
    link.send(Done() if assignment.task == "serve" else Ready())


async def _serve(
    assignment: Assignment, executor: Executor, observer: Observer, faults: Switchboard, link: Link
) -> None:
    before = asyncio.all_tasks()
    with taking_requests(assignment.requests_address, executor.submit):
        link.send(Ready())
        stop = asyncio.create_task(_obey(link, faults))
        while not stop.done():
            due_at = time.monotonic() + REPORT_EVERY_S
            await asyncio.wait([stop], timeout=REPORT_EVERY_S)
            lag_s = max(0.0, time.monotonic() - due_at)
            link.send(Observations(*observer.drain(), faults.new_hits(), lag_s))
    observer.end_all()
    faults.all_off()
    link.send(Observations(*observer.drain(), faults.new_hits()))
    await link.flush()
    stop.result()
    if left_running := asyncio.all_tasks() - before:
        for task in left_running:
            task.cancel()
        await asyncio.wait(left_running, timeout=_CANCEL_WAIT_S)


async def _obey(link: Link, faults: Switchboard) -> None:
    """Returns at the first message that is not a switch, which means stop."""
    while isinstance(message := await link.receive(), Switch):
        faults.switch(message.fault, message.on)
        link.send(message)


if __name__ == "__main__":
    main(sys.argv[1])
