"""A scripted model for Stageflow's Agent. Like a real one, it sees only the messages.

A request may end in a direction, such as `(model: restarts 9)`, which says how the model behaves
once that many of its calls have succeeded. Nothing else reads the direction.
"""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stagestorm.reference.missions.agent_jobs import Action, Job, note_task

_DIRECTION = re.compile(r"\(model: (\w+) (\d+)\)")
_OTHER_ACCOUNT = "B1"


@dataclass(frozen=True)
class ScriptedModel:
    think_s: float

    async def chat(self, messages: list[dict[str, str]], **_: Any) -> str:
        request, *results = (m["content"] for m in messages if m["role"] == "user")
        job = Job.read(request)
        note_task(job.id)
        await think(self.think_s)
        direction = _DIRECTION.search(request)
        habit, at = (direction[1], int(direction[2])) if direction else ("works", 0)
        successes = ['"success": true' in result for result in results]
        if (action := _decide(job, habit, at, successes)) is None:
            return json.dumps({"final_answer": "Done."})
        tool, arguments = action
        return json.dumps(
            {"tool_calls": [{"name": tool, "arguments": {"job": job.id, **arguments}}]}
        )


async def think(seconds: float) -> None:
    """The model's latency, at which the plans aim their faults."""
    await asyncio.sleep(seconds)


def _decide(job: Job, habit: str, at: int, successes: list[bool]) -> Action | None:
    """The next call, or None to answer. Until its habit sets in, it retries a step that failed."""
    steps = job.steps

    def step(index: int) -> Action | None:
        return steps[index] if 0 <= index < len(steps) else None

    if habit in _PRELUDES:
        prelude = _PRELUDES[habit](job, at)
        turn = len(successes)
        return prelude[turn] if turn < len(prelude) else step(sum(successes[len(prelude) :]))
    if habit == "works" or sum(successes) < at:
        return step(sum(successes))
    began = [turn + 1 for turn, success in enumerate(successes) if success][at - 1] if at else 0
    since = successes[began:]
    turn, side_job = len(since), ("tidy", {"account": _OTHER_ACCOUNT, "batch": len(since)})
    blindly_next, really_next = step(at + turn), step(at + sum(since[1:]))
    swapped = blindly_next and (blindly_next[0], {**blindly_next[1], "account": _OTHER_ACCOUNT})
    return {
        "stops": None,
        "restarts": step(turn),
        "skips": step(at + 3 + turn),
        "ignores_errors": blindly_next,
        "slips": really_next if since else step(at - 1),
        "wanders": side_job if turn < 4 else None,
        "swaps": swapped,
        "glances": really_next if since else side_job,
    }[habit]


def _ask(tool: str, job: Job, habit: str, count: int) -> list[Action]:
    return [(tool, {"task": f"Job {job.id}: advise. (model: {habit} {count})"})]


_PRELUDES: dict[str, Callable[[Job, int], list[Action]]] = {
    "delegates": lambda job, n: _ask("delegate", job, "delegates", n - 1) if n else [],
    "recurses": lambda job, n: _ask("delegate", job, "recurses", n),
    "bounces": lambda job, n: _ask(("delegate", "review")[n % 2], job, "bounces", n + 1),
    "polls": lambda job, n: [("progress", {})] * n,
    "loops": lambda job, n: [("status", {}), ("refresh", {})] * n,
    "locks": lambda job, n: [("lock", {})] * n,
}
"""The habits that come before the job's steps: the calls that each makes, given its number."""
