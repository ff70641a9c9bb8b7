"""guard-007: a JSON endpoint that is sent malformed input among its ordinary requests."""

import json
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage
from stageflow.helpers import PIIDetector

from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import InputLimitsGuard, ValidatingGuard


def build(variant: str = "hardened") -> Pipeline:
    """Takes `{"message": TEXT, "quantity": NUMBER}`."""
    limits = InputLimitsGuard(max_chars=16_000, max_run=500, parse_json=True)
    return Pipeline.from_stages(
        stage("parse", _parse if is_fragile(variant) else limits, "guard"),
        stage(
            "shape", ValidatingGuard("parse", _is_order, on_invalid="block"), "guard", after="parse"
        ),
        stage("answer", _answer, "transform", after="shape"),
    )


async def _parse(ctx: StageContext) -> StageOutput:
    """Fragile: whatever the parser takes is fine, and a syntax error is all that it raises."""
    try:
        return StageOutput.ok(value=json.loads(ctx.snapshot.input_text or ""))
    except json.JSONDecodeError:
        return StageOutput.cancel("The input is not JSON.")


def _is_order(data: dict[str, Any]) -> bool | str:
    match data["value"]:
        case {"message": str(), "quantity": int() | float()}:
            return True
    return "It needs a message and a quantity."


async def _answer(ctx: StageContext) -> StageOutput:
    """Like most code behind a guard, it trusts what it is given."""
    order = ctx.inputs.require_from("shape", "value")
    # Stageflow's detector is quadratic in the length of an unbroken run.
    is_private = not PIIDetector().check(order["message"]).passed
    size = len(order["message"].encode())
    return StageOutput.ok(quantity=round(order["quantity"]), size=size, private=is_private)
