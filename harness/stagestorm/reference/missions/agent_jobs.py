"""The work of the agent missions: moving an account, batch by batch, with Stageflow tools.

The tools keep a record of what was really done. The check reads that, not what the agent says.
"""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stageflow.tools.base import ToolInput, ToolOutput

Action = tuple[str, dict[str, Any]]
Payload = dict[str, Any]

STEPS = ("export", "convert", "load")
_REQUEST = re.compile(r"Job (\d+): (?:move account (\w+), batches: (\d+)|advise)\.")


@dataclass(frozen=True)
class Job:
    """`Job 7: move account A7, batches: 8.` or, for a sub-agent, `Job 7: advise.`"""

    id: int
    account: str | None
    batches: int

    @classmethod
    def read(cls, text: str | None) -> "Job":
        if not (found := _REQUEST.search(text or "")):
            raise ValueError(f"Expected 'Job 7: move account A7, batches: 8.', got {text!r}.")
        return cls(int(found[1]), found[2], int(found[3] or 0))

    @property
    def steps(self) -> list[Action]:
        return [
            (tool, {"account": self.account, "batch": batch})
            for batch in range(self.batches)
            for tool in STEPS
        ]


@dataclass
class _Record:
    changes: list[Action] = field(default_factory=list)
    polls: int = 0
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    """Each that the model or a tool has run in."""


_RECORDS: defaultdict[int, _Record] = defaultdict(_Record)


def note_task(job: int) -> None:
    if task := asyncio.current_task():
        _RECORDS[job].tasks.add(task)


@dataclass(frozen=True)
class Tool:
    """A Stageflow tool that calls a function with the model's arguments."""

    name: str
    run: Callable[..., Awaitable[Payload]]
    description: str = ""

    @property
    def action_type(self) -> str:
        return self.name

    async def execute(self, input: ToolInput, ctx: dict[str, Any]) -> ToolOutput:
        if "job" in (arguments := input.action.payload):
            note_task(arguments["job"])
        return ToolOutput(success=True, data=await self.run(**arguments))


async def change(tool: str, job: int, **arguments: Any) -> Payload:
    """The accounts service, at which the plans aim their faults."""
    await asyncio.sleep(0.001)
    _RECORDS[job].changes.append((tool, arguments))
    return {"changed": arguments["account"]}


async def progress(job: int) -> Payload:
    _RECORDS[job].polls += 1
    return {"percent": _RECORDS[job].polls}


async def pending(job: int) -> Payload:
    return {"state": "pending"}


async def lock(job: int) -> Payload:
    """Waits for a lock that nobody frees, and takes a cancellation for a reason to try again."""
    never = asyncio.Event()
    with suppress(asyncio.CancelledError):
        await never.wait()
    await never.wait()
    return {}


async def check(input: str, output: dict[str, Payload]) -> str | bool:
    """The job was done exactly, or handed over with nothing out of order. Nothing still runs."""
    job = Job.read(input)
    record, steps = _RECORDS.pop(job.id, _Record()), job.steps
    if running := sum(not task.done() for task in record.tasks):
        return f"it answered, but tasks of this job are still running: {running}"
    for index, made in enumerate(record.changes):
        if steps[index : index + 1] != [made]:
            return f"change {index + 1} was {made}, which is not step {index + 1} of the job"
    if "ticket" not in output["agent"] and len(record.changes) < len(steps):
        return f"it reported success after {len(record.changes)} of {len(steps)} steps"
    return True
