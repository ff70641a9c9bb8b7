"""Runs `before_run`, and checks the plan's other code, for a run that has no actor to do it."""

import asyncio
import sys
from pathlib import Path

from stagestorm.errors import Problem, SetupError
from stagestorm.processes.call import NoAnswer, errand, reply
from stagestorm.processes.supervisor import Supervisor
from stagestorm.worker.assignment import Assignment
from stagestorm.worker.build import before_run, import_code, references

_TIMEOUT_S = 600.0
_NAME = "hooks"


async def run_hooks(supervisor: Supervisor, assignment: Assignment) -> None:
    """Raises SetupError."""
    if not references(assignment.typed_plan):
        return
    asked = str(assignment.save(supervisor.scratch, supervisor.log_of(_NAME)))
    try:
        problems = await errand(
            supervisor, _NAME, __name__, asked, answer=list[Problem], timeout_s=_TIMEOUT_S
        )
    except NoAnswer as error:
        problems = [Problem(f"its process {error}", ("before_run",))]
    if problems:
        raise SetupError(*problems)


def main(asked: str, answered: str) -> None:
    assignment = Assignment.from_json(Path(asked).read_text())
    assignment.move_in()
    code, problems, unsure = import_code(assignment.typed_plan, assignment.search_paths)
    problems += unsure
    try:
        if not problems:
            asyncio.run(before_run(code))
    except SetupError as error:
        problems += error.problems
    reply(answered, problems)


if __name__ == "__main__":
    main(*sys.argv[1:])
