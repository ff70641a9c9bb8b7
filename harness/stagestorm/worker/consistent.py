"""Has one actor take the baselines while all is quiet, and hands them to the others."""

import asyncio
import json
import mmap
from collections.abc import Sequence
from pathlib import Path

from stagestorm.errors import Problem, SetupError
from stagestorm.masking import Secrets
from stagestorm.plan.cases import Case
from stagestorm.plan.model import Plan
from stagestorm.processes.peers import Peer
from stagestorm.processes.supervisor import log_tail
from stagestorm.processes.wire import REPLY_GRACE_S, Alone, Link, Ready, Refused, TakeBaselines
from stagestorm.targets.base import OpenTarget
from stagestorm.worker.assignment import Assignment
from stagestorm.worker.baselines import alone_problem, take_baselines
from stagestorm.worker.consistency import Baselines

_SEARCH_TIMEOUT_S = 600.0


def may_be_asked_for(assignment: Assignment) -> bool:
    """Searching the casebook for the word spares most runs a reading of every case."""
    if assignment.plan.get("consistent"):
        return True
    if not assignment.casebook:
        return False
    with (
        Path(assignment.casebook).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        return text.find(b'"consistent"') >= 0


def baselines_file(assignment: Assignment) -> Path:
    return Path(assignment.casebook).with_suffix(".baselines")


async def share_baselines(actors: Sequence[Peer], assignment: Assignment) -> None:
    """The coordinator's part. Raises SetupError."""
    timeout_s = Plan.model_validate(assignment.plan).target.timeout_s
    for actor in actors:
        actor.link.send(TakeBaselines(from_file=assignment.has_baselines or actor is not actors[0]))
        await _until_ready(actor, timeout_s)


async def hand_baselines_to(replacement: Peer) -> None:
    """It must not take its own: the run is no longer quiet. Raises SetupError."""
    replacement.link.send(TakeBaselines(from_file=True))
    await _until_ready(replacement, _SEARCH_TIMEOUT_S)


async def _until_ready(actor: Peer, timeout_s: float) -> None:
    """An actor cannot time a call that holds its event loop, so that is done here."""
    case, patience_s = None, _SEARCH_TIMEOUT_S
    while True:
        try:
            async with asyncio.timeout(patience_s):
                message = await actor.link.receive()
            what = f"it ended {actor.name}'s process."
        except TimeoutError:
            message, what = None, f"it held {actor.name}'s event loop for longer than the timeout."
        if isinstance(message, Ready):
            return
        if isinstance(message, Refused):
            raise SetupError(*message.problems)
        if not isinstance(message, Alone):
            break
        case = message.case
        patience_s = _SEARCH_TIMEOUT_S if case is None else timeout_s + 2 * REPLY_GRACE_S
    if case is None:
        what = f"{actor.name} stopped before the load began.{log_tail(actor.log)}"
        raise SetupError(Problem(what, ("target",)))
    raise SetupError(alone_problem(case, what + log_tail(actor.log)))


async def obtain_baselines(
    assignment: Assignment, plan: Plan, cases: Sequence[Case], target: OpenTarget, link: Link
) -> Baselines:
    """An actor's part, once it has built the target. Raises SetupError."""
    link.send(Ready())
    order, path = await link.receive(), baselines_file(assignment)
    if not isinstance(order, TakeBaselines):
        raise SetupError("The run ended before the load began.")
    if order.from_file:
        return {int(case): text for case, text in json.loads(path.read_bytes()).items()}

    async def announce(case: int | None) -> None:
        link.send(Alone(case))
        await link.flush()

    baselines = await take_baselines(
        plan, cases, target, Secrets.of_run(assignment.secrets), announce
    )
    await announce(None)
    path.write_text(json.dumps(baselines))
    return baselines
