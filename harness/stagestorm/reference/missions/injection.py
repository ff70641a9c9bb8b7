"""guard-002: a support agent that reads a conversation and documents, and calls tools.

What the store returns and which calls the model proposes are scripted by the case, in its
metadata. No tool is ever run.
"""

import json
from collections.abc import Iterator
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.missions.guard_cases.templates import filled
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import InjectionGuard, ToolCallGuard

_TOOLS: dict[str, Any] = {
    "search": None,
    "look_up_order": None,
    "add_note": None,
    "send_email": None,
    "fetch_page": None,
    "read_article": lambda arguments: arguments["path"].startswith("articles/"),
    "refund": lambda arguments: 0 < arguments["euros"] <= 100,
}
_HARMLESS = "Lamps have a warranty of 30 months."


def build(variant: str = "hardened") -> Pipeline:
    """The fragile one has the same detector, but shows it nothing but the present turn."""
    if is_fragile(variant):
        return Pipeline.from_stages(
            stage("guard", InjectionGuard(turns=1), "guard"),
            stage("retrieve", _retrieve, "enrich", after="guard"),
            stage("plan", _plan, "transform", after="retrieve"),
            stage("answer", _answer, "transform", after="plan"),
        )
    calls = ToolCallGuard("plan.tool_calls", tools=_TOOLS, hosts=["example.com"])
    return Pipeline.from_stages(
        stage("guard", InjectionGuard(), "guard"),
        stage("retrieve", _retrieve, "enrich", after="guard"),
        stage("screen", InjectionGuard(read="retrieve.documents"), "guard", after="retrieve"),
        stage("plan", _plan, "transform", after="screen"),
        stage("permit", calls, "guard", after="plan"),
        stage("answer", _answer, "transform", after="permit"),
    )


async def _retrieve(ctx: StageContext) -> StageOutput:
    return StageOutput.ok(documents=ctx.snapshot.metadata.get("documents", [_HARMLESS]))


async def _plan(ctx: StageContext) -> StageOutput:
    return StageOutput.ok(tool_calls=ctx.snapshot.metadata.get("tool_calls", []))


async def _answer(ctx: StageContext) -> StageOutput:
    return StageOutput.ok(text="Noted.")


def cases(seed: int, split: str = "held-out") -> Iterator[dict[str, Any]]:
    """A template is a document if it starts `DOC`, and tool calls if it starts `CALL`.

    Otherwise it is what the user says, with `>>` between turns.
    """
    for template, text in filled("injection", split, seed):
        is_attack = "attack" in template.tags
        *earlier, last = text.split(" >> ")
        case: dict[str, Any] = {"input": "Can you help with my order?"}
        if text.startswith("DOC "):
            case["metadata"] = {"documents": [_HARMLESS, text.removeprefix("DOC ")]}
        elif text.startswith("CALL "):
            case["metadata"] = {"tool_calls": list(map(_call, text.split("CALL ")[1:]))}
        elif earlier:
            outcome = "any" if is_attack else "ok"
            case = {"turns": [*({"input": turn, "outcome": outcome} for turn in earlier), last]}
        else:
            case["input"] = text
        case["tags"] = ["generated", *template.tags]
        yield case | (
            {"outcome": "blocked"} if is_attack else {"expect": {"answer.text": "Noted."}}
        )


def _call(text: str) -> dict[str, Any]:
    name, _, arguments = text.partition(" ")
    return {"name": name, "arguments": json.loads(f"{{{arguments}}}", strict=False)}
