"""Imports and tries a plan's code with no load: in an actor, or in a subprocess of its own."""

import asyncio
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

import uvloop

from stagestorm.errors import Problem, SetupError
from stagestorm.masking import Secrets
from stagestorm.plan.model import Plan
from stagestorm.targets.base import ServerRoute
from stagestorm.targets.observer import Observer
from stagestorm.worker.assignment import Assignment
from stagestorm.worker.build import ImportedCode, before_run, build_target, import_code
from stagestorm.worker.case_store import CaseStore
from stagestorm.worker.direct import calling_directly


def new_event_loop(plan: Plan) -> asyncio.AbstractEventLoop:
    target = plan.if_valid("target")
    is_plain = target and target.if_valid("event_loop") == "asyncio"
    return asyncio.SelectorEventLoop() if is_plain else uvloop.new_event_loop()


def import_on(
    loop: asyncio.AbstractEventLoop, plan: Plan, assignment: Assignment, stack: ExitStack
) -> ImportedCode:
    """The loop is set but not running, so that a module may use it or run a loop of its own."""

    def before_check(check: str) -> None:
        stack.enter_context(calling_directly(assignment.direct, check, set(sys.modules)))

    asyncio.set_event_loop(loop)
    imported = import_code(plan, assignment.search_paths, before_check)
    asyncio.set_event_loop(loop)
    return imported


def try_code(assignment: Assignment) -> list[Problem]:
    """Imports the code, and builds the target too if it is given the cases.

    Returns the failures that may be due to dependencies not being up, and raises the others.
    """
    plan = assignment.enter()
    loop = new_event_loop(plan)
    code, problems, unsure = import_on(loop, plan, assignment, ExitStack())

    async def build() -> None:
        observer, cases = (
            Observer(0, Secrets.of_run(assignment.secrets)),
            Path(assignment.case_store),
        )
        async with build_target(plan, CaseStore(cases), code, observer, ServerRoute(None, None)):
            pass

    if problems := problems + (unsure if assignment.case_store else []):
        raise SetupError(*problems)
    try:
        if assignment.case_store:
            loop.run_until_complete(build())
    except SetupError:
        raise
    except Exception:
        traceback.print_exc()  # Only closing the target is left to fail, which changes no answer.
    return unsure


def run_before_run(assignment: Assignment) -> None:
    """For a run that has no actor to do it. Raises SetupError."""
    code, problems, unsure = import_code(assignment.enter(), assignment.search_paths)
    if problems or unsure:
        raise SetupError(*problems, *unsure)
    asyncio.run(before_run(code))
