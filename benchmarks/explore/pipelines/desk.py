"""What the pipelines share: a shop's help desk, with the five stages of the demo.

Each stage here refuses an empty input, so that no fault gets a wrong answer out of these alone.
"""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, TimeoutInterceptor, stage

from stagestorm.stages import CircuitBreaker, RetryStage

POLICIES = {
    "refund": "A refund is paid within 5 days.",
    "warranty": "The warranty lasts 24 months.",
    "delivery": "Standard delivery costs 4 euros.",
    "voucher": "A voucher is valid for 3 years.",
}
CALL_TIMEOUT_S = 0.2

quick_breaker = partial(CircuitBreaker, failures=3, reset_after_s=0.2)


class StageTimeout(TimeoutInterceptor):
    DEFAULT_TIMEOUT_MS = 600


INTERCEPTORS = [StageTimeout()]


def question(ctx: StageContext) -> str:
    return ctx.snapshot.input_text or ""


def look_up(asked: str, policies: Mapping[str, str] = POLICIES) -> list[str]:
    return [policy for topic, policy in policies.items() if topic in asked]


def timed(call: Any) -> RetryStage:
    """One attempt, which is given up if it hangs."""
    return RetryStage(call, attempts=1, attempt_timeout_s=CALL_TIMEOUT_S)


async def guard(ctx: StageContext) -> StageOutput:
    return StageOutput.cancel("Too long.") if len(question(ctx)) > 500 else StageOutput.ok()


async def route(ctx: StageContext) -> StageOutput:
    return StageOutput.ok(team="billing" if "refund" in question(ctx) else "support")


async def search(ctx: StageContext) -> StageOutput:
    await asyncio.sleep(0.002)
    return StageOutput.ok(documents=look_up(question(ctx)))


async def answer(ctx: StageContext) -> StageOutput:
    if not (documents := ctx.inputs.get_from("retrieve", "documents")):
        raise LookupError("Nothing was retrieved.")
    return StageOutput.ok(text=documents[0])


async def validate(ctx: StageContext) -> StageOutput:
    if not ctx.inputs.get_from("answer", "text"):
        raise ValueError("The answer is empty.")
    return StageOutput.ok()


def pipeline(retrieve: Any = search, answer: Any = answer) -> Pipeline:
    return Pipeline.from_stages(
        stage("guard", guard, "guard"),
        stage("route", route, "route", after="guard"),
        stage("retrieve", retrieve, "enrich", after="route"),
        stage("answer", answer, "transform", after="retrieve"),
        stage("validate", validate, "guard", after="answer"),
    )
