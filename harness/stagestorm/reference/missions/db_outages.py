"""enrich-007: five tenants search one Chroma server, each over a link that fails in its own way."""

import itertools
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.corpus import FACTS
from stagestorm.reference.json_api import UnavailableError
from stagestorm.reference.keyword_index import KeywordIndex
from stagestorm.reference.missions.chroma_pool import (
    DOCUMENTS,
    POOL_SIZE,
    PooledSearch,
    pooled_search,
)
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.reference.support_desk import KeywordSearch
from stagestorm.stages import CircuitBreaker, FallbackChainStage, LoadSheddingStage, RetryStage

_TENANTS = ("hung", "reset", "cut-off", "locked-out", "starved")


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline. A request names its tenant, whose address for Chroma is `NAME_URL`."""
    spare = KeywordSearch(KeywordIndex(DOCUMENTS))
    async with AsyncExitStack() as stack:
        searches = {}
        for tenant in _TENANTS:
            variable = f"{tenant.upper().replace('-', '_')}_URL"
            search = await stack.enter_async_context(pooled_search(variable))
            searches[tenant] = (
                partial(_best_effort, search)
                if is_fragile(variant)
                else _protected(tenant, search, spare).execute
            )

        async def retrieve(ctx: StageContext) -> StageOutput:
            return await searches[ctx.snapshot.metadata["tenant"]](ctx)

        yield Pipeline.from_stages(
            stage("retrieve", retrieve, "enrich"),
            stage("answer", _answer, "transform", after="retrieve"),
        )


def _protected(tenant: str, search: PooledSearch, spare: KeywordSearch) -> FallbackChainStage:
    # A 401 is no UnavailableError, so it is not retried.
    retried = RetryStage(
        search, attempts=2, attempt_timeout_s=0.45, backoff_s=0.05, retry_on=UnavailableError
    )
    pooled = LoadSheddingStage(retried, concurrency=POOL_SIZE, max_wait_s=0.1)
    return FallbackChainStage(
        {"chroma": pooled, "keywords": spare},
        breaker=lambda name: CircuitBreaker(f"{name}.{tenant}", failures=3, reset_after_s=0.25),
    )


async def _best_effort(search: PooledSearch, ctx: StageContext) -> StageOutput:
    """The flaws: it waits for as long as it takes, and a failure looks like finding nothing."""
    try:
        return await search.execute(ctx)
    except Exception:
        return StageOutput.ok(documents=[])


async def _answer(ctx: StageContext) -> StageOutput:
    documents = ctx.inputs.require_from("retrieve", "documents")
    best = KeywordIndex(documents).search(ctx.snapshot.input_text or "", 1)
    return StageOutput.ok(text=best[0] if best else "We have no such product.")


def cases() -> Iterator[dict[str, Any]]:
    # One fact is skipped in each round, so that each tenant is asked about several topics.
    for number, tenant in enumerate(itertools.cycle(_TENANTS)):
        fact = FACTS[(number + number // len(_TENANTS)) % len(FACTS)]
        yield {
            "input": fact.question,
            "metadata": {"tenant": tenant},
            "tags": [tenant],
            "expect": {"answer.text": fact.document},
        }
