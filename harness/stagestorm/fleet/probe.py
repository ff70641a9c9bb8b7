"""Tries a plan's code in a plain process, with no Ray, no services and no load."""

from dataclasses import replace
from pathlib import Path

from stagestorm.engine.dependencies import stand_in_env, stand_in_routes
from stagestorm.errors import Problem, SetupError
from stagestorm.fleet.fleet import assignment_for
from stagestorm.fleet.placement import assign
from stagestorm.outbound.guard import guarding_plan
from stagestorm.plan.draft import Draft
from stagestorm.processes.peers import listening_for
from stagestorm.processes.supervisor import Supervisor, python_module
from stagestorm.worker.build import references


async def probe(draft: Draft, casebook: Path | None = None) -> list[Problem]:
    """Imports the code and, given the plan's cases, builds the target.

    Returns the failures that may be due to dependencies not being up; raises the others.
    """
    with Supervisor(secrets=draft.secrets) as supervisor:
        env = stand_in_env(draft.document.data, port := supervisor.reserve_port())
        async with (
            guarding_plan(supervisor, draft) as guard,
            guard.before_load(),
            listening_for(supervisor, ["probe"]) as (peer,),
        ):
            command = python_module("stagestorm.worker.actor", str(peer.address))
            async with supervisor.start("probe", command, grace_s=0) as child:
                env |= await guard.open(stand_in_routes(draft.document.data, port))
                await peer.until_connected(child)
                assignment = assignment_for(draft, env, casebook)
                return await assign(
                    peer, replace(assignment, task="build" if casebook else "import")
                )


async def import_problems(draft: Draft) -> list[Problem]:
    """What is certainly wrong with the plan's code, to report along with other problems."""
    try:
        if references(draft.plan):
            await probe(draft)
    except SetupError as error:
        return list(error.problems)
    return []
