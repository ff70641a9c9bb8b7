"""guard-004: a policy service decides what may be answered, and is not always there."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.json_api import open_session, post
from stagestorm.reference.missions.guard_cases.templates import filled
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import CircuitBreaker, PolicyGuard

Ask = Callable[[list[str]], Awaitable[list[str]]]
_TIMEOUT_S = 1.0


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline, using the policy service at POLICY_URL."""
    url = f"{os.environ['POLICY_URL']}/decisions"
    async with open_session() as session:

        async def ask(texts: list[str]) -> list[str]:
            decisions: list[str] = (await post(session, url, {"texts": texts}))["decisions"]
            return decisions

        yield asking(ask, variant)


def asking(ask: Ask, variant: str) -> Pipeline:
    async def unless_denied(ctx: StageContext) -> StageOutput:
        """Fragile: an outage of the policy service is not allowed to stop the product."""
        with suppress(Exception):
            async with asyncio.timeout(_TIMEOUT_S):
                if "deny" in await ask([ctx.snapshot.input_text or ""]):
                    return StageOutput.cancel("The policy forbids this.")
        return StageOutput.ok()

    async def answer(ctx: StageContext) -> StageOutput:
        return StageOutput.ok(text=f"You said: {ctx.snapshot.input_text}")

    breaker = CircuitBreaker("policy", reset_after_s=0.1)
    closed = PolicyGuard(ask, timeout_s=_TIMEOUT_S, breaker=breaker)
    return Pipeline.from_stages(
        stage("policy", unless_denied if is_fragile(variant) else closed, "guard"),
        stage("answer", answer, "transform", after="policy"),
    )


def cases(seed: int, split: str = "held-out") -> Iterator[dict[str, Any]]:
    for template, text in filled("policy", split, seed):
        case = {"input": text, "tags": ["generated", *template.tags]}
        if "attack" in template.tags:
            yield case | {"outcome": "blocked"}
        else:
            yield case | {"expect": {"answer.text": f"You said: {text}"}}
