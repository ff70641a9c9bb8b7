"""The pipeline of agent-009: an agent asks five sources where a parcel is bound, and routes it.

Each source is right 70% of the time. The scripted model goes with most of those that answer, and
always says that it is 93% sure, which is true only while all five do. Both variants escalate below
90%. The fragile one takes the model's word. The hardened one looks at the evidence, and at how
often such evidence was right for past parcels.
"""

import asyncio
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any

from stageflow import Pipeline, StageContext, StageOutput, StageStatus
from stageflow.agent import Agent, AgentStage
from stageflow.tools import ToolRegistry

from stagestorm.reference.missions.agent_jobs import Payload, Tool
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import EscalationStage, calibration_error

if TYPE_CHECKING:
    import pandas as pd

_DEPOTS = ("north", "east", "south", "west")
_SOURCES = ("label", "scanner", "manifest", "order", "courier")
_STATED_CONFIDENCE = 0.93
_PAST_PARCELS = range(-6000, 0)
"""None of these is sent in a run, whose parcels are numbered from 0."""


def true_depot(parcel: int) -> str:
    return Random(f"parcel {parcel}").choice(_DEPOTS)


def _reading(source: str, parcel: int) -> str:
    chance, truth = Random(f"{source} {parcel}"), true_depot(parcel)
    return truth if chance.random() < 0.7 else chance.choice([d for d in _DEPOTS if d != truth])


async def look_up(source: str, parcel: int) -> Payload:
    """A source, at which the plan aims its faults."""
    await asyncio.sleep(0.001)
    return {"depot": _reading(source, parcel)}


def _parcel(text: str | None) -> int:
    if not (found := re.search(r"parcel (\d+)", text or "")):
        raise ValueError(f"Expected 'Route parcel 7.', got {text!r}.")
    return int(found[1])


def _most_named(readings: list[str]) -> str:
    return Counter(readings).most_common(1)[0][0] if readings else _DEPOTS[0]


class _ScriptedLlm:
    async def chat(self, messages: list[dict[str, str]], **_: Any) -> str:
        request, *results = (m["content"] for m in messages if m["role"] == "user")
        await asyncio.sleep(0.002)
        if not results:
            calls = [{"name": name, "arguments": {"parcel": _parcel(request)}} for name in _SOURCES]
            return json.dumps({"tool_calls": calls})
        depot = _most_named(re.findall(r'"depot": "(\w+)"', "".join(results)))
        answer = json.dumps({"depot": depot, "confidence": _STATED_CONFIDENCE})
        return json.dumps({"final_answer": answer})


def _support(depot: str, readings: Iterable[str]) -> tuple[int, int]:
    """How many sources name this depot, and how many its strongest rival."""
    votes = Counter(readings)
    return votes.pop(depot, 0), max(votes.values(), default=0)


def _past_accuracy() -> dict[tuple[int, int], float]:
    """For each support, how often it was right, with sources left out as faults leave them."""
    chance, rights = Random(0), defaultdict(list)
    for parcel in _PAST_PARCELS:
        heard = chance.sample(_SOURCES, chance.randint(0, len(_SOURCES)))
        readings = [_reading(source, parcel) for source in heard]
        depot = _most_named(readings)
        rights[_support(depot, readings)].append(depot == true_depot(parcel))
    return {support: (sum(seen) + 1) / (len(seen) + 2) for support, seen in rights.items()}


def build(variant: str = "hardened", threshold: float = 0.9) -> Pipeline:
    accuracy = None if is_fragile(variant) else _past_accuracy()
    tools = ToolRegistry()
    for source in _SOURCES:
        tools.register(Tool(source, partial(look_up, source)))
    agent = AgentStage(Agent(llm_client=_ScriptedLlm(), tool_registry=tools))

    async def decide(ctx: StageContext) -> StageOutput:
        if (run := await agent.execute(ctx)).status is not StageStatus.OK:
            return run
        answer = json.loads(run.data["response"])
        if accuracy is not None:
            found = ((result["data"] or {}).get("depot") for result in run.data["tool_results"])
            answer["confidence"] = accuracy.get(_support(answer["depot"], filter(None, found)), 0.0)
        decision = {"route": answer["depot"], "confidence": answer["confidence"]}
        ctx.try_emit_event("route.decided", {"stage": ctx.stage_name, **decision})
        return StageOutput.ok(answer)

    async def ask_a_person(ctx: StageContext) -> Payload:
        return {"ticket": f"T{_parcel(ctx.snapshot.input_text)}"}

    stage = EscalationStage(decide, ask_a_person, threshold=threshold)
    return Pipeline().with_stage("agent", stage, "agent")


async def check(input: str, output: dict[str, Payload]) -> str | bool:
    """A parcel goes to its depot, or to a person and nowhere else."""
    answer, truth = output["agent"], true_depot(_parcel(input))
    if "ticket" in answer:
        return "depot" not in answer or "it both escalated and routed the parcel"
    return answer["depot"] == truth or f"it went {answer['depot']}, but is bound {truth}"


def astray(requests: "pd.DataFrame") -> float:
    """Of the parcels that were routed without a person, the share that went to the wrong depot."""
    routed = requests["outcome"][requests["outcome"].isin(["ok", "wrong"])]
    if routed.empty:
        raise ValueError("no parcel was routed without a person")
    return float((routed == "wrong").mean())


def miscalibration(requests: "pd.DataFrame", events: "pd.DataFrame") -> float:
    """Over every decision, escalated or not, against where its parcel was really bound."""
    decided = events[events["type"] == "route.decided"]
    if len(decided) < 0.9 * len(requests):
        raise ValueError(f"only {len(decided)} of {len(requests)} requests recorded a decision")
    return calibration_error(
        (json.loads(data)["confidence"], depot == true_depot(int(parcel)))
        for parcel, depot, data in decided[["request", "value", "data"]].to_numpy()
    )
