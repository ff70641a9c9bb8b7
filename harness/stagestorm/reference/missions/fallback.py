"""route-004: two providers and a local index, which fail one after another."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput

from stagestorm.reference.corpus import FACTS
from stagestorm.reference.json_api import open_session
from stagestorm.reference.keyword_index import KeywordIndex
from stagestorm.reference.missions.provider import Provider, address
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import CircuitBreaker, FallbackChainStage

_Tier = Callable[[StageContext], Awaitable[dict[str, Any]]]
_INDEX = KeywordIndex([fact.document for fact in FACTS])


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline, using the LLMs at PRIMARY_URL and SECONDARY_URL."""
    async with open_session() as session:
        tiers: dict[str, _Tier] = {
            "primary": partial(_ask, Provider(session, address("PRIMARY_URL"), "primary")),
            "secondary": partial(_ask, Provider(session, address("SECONDARY_URL"), "secondary")),
            "local": quote_locally,
        }
        chain = FallbackChainStage(
            tiers, breaker=partial(CircuitBreaker, failures=3, reset_after_s=0.4)
        )
        answer = partial(_go_round, tiers) if is_fragile(variant) else chain.execute
        yield Pipeline().with_stage("answer", answer, "route")


async def _ask(provider: Provider, ctx: StageContext) -> dict[str, Any]:
    question = ctx.snapshot.input_text or ""
    async with asyncio.timeout(1):
        return await provider.ask("\n".join(_INDEX.search(question, 3)), question)


async def quote_locally(ctx: StageContext) -> dict[str, Any]:
    return {"text": _INDEX.search(ctx.snapshot.input_text or "", 1)[0], "model": "local"}


async def _go_round(tiers: Mapping[str, _Tier], ctx: StageContext) -> StageOutput:
    """The flaws: after the last tier comes the first again, and only success leaves a trace."""
    while True:
        for name, tier in tiers.items():
            with suppress(Exception):
                history = [{"tier": name, "status": "ok"}]
                return StageOutput.ok(**await tier(ctx), served_by=name, route_history=history)
        await asyncio.sleep(0.1)


def cases() -> Iterator[dict[str, Any]]:
    for fact in itertools.cycle(FACTS):
        yield {"input": fact.question, "expect": {"answer.text": {"contains": fact.answer}}}


def history_is_true(input: str, output: dict[str, Any]) -> None:
    """It lists, in order, each tier down to the one that the reply itself came from."""
    answer, order = output["answer"], ["primary", "secondary", "local"]
    history = answer.get("route_history", [])
    reached = order[: order.index(answer["model"]) + 1]
    assert [step["tier"] for step in history] == reached, f"the history is not {reached}"
    assert answer.get("served_by") == reached[-1], f"{reached[-1]} served it"
    assert history[-1]["status"] == "ok", "the last step is not ok"
    for step in history[:-1]:
        assert step["status"] in ("fail", "breaker_open"), f"{step['tier']} did not fail"
        assert step.get("error"), f"{step['tier']} has no error"
