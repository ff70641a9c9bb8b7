"""enrich-008: retrieval through a cache and a small pool, up to twice what the pool can serve."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from stageflow import Pipeline, StageContext, StageOutput

from stagestorm.reference.corpus import FACTS
from stagestorm.reference.missions.chroma_pool import POOL_SIZE, PooledSearch, pooled_search
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import CacheStage, LoadSheddingStage

if TYPE_CHECKING:
    import pandas as pd

_TTL_S = 1.0
_STAMPEDE = range(3, 203)
"""The requests of the plan's `stampede` phase."""


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline, using Chroma at CHROMA_URL."""
    async with pooled_search("CHROMA_URL") as search:
        bounded = LoadSheddingStage(search, concurrency=POOL_SIZE, queue=10, max_wait_s=0.25)
        cached = CacheStage(bounded, key=lambda ctx: ctx.snapshot.input_text, ttl_s=_TTL_S)
        retrieve = _LookAside(search).execute if is_fragile(variant) else cached.execute
        yield Pipeline().with_stage("retrieve", retrieve, "enrich")


class _LookAside:
    """The flaws: every miss makes a call of its own, and waits for the pool without limit."""

    def __init__(self, search: PooledSearch) -> None:
        self._search = search
        self._entries: dict[str | None, tuple[float, StageOutput]] = {}

    async def execute(self, ctx: StageContext) -> StageOutput:
        question = ctx.snapshot.input_text
        if (entry := self._entries.get(question)) and entry[0] > time.monotonic():
            return entry[1]
        output = await self._search.execute(ctx)
        self._entries[question] = time.monotonic() + _TTL_S, output
        return output


def cases() -> Iterator[dict[str, Any]]:
    """Outside the stampede, no input comes twice, or a cache hit could hide a backlog."""
    hot, *others = FACTS
    # Each round has one more trailing space, which changes the cache's key but not the search.
    cold = ((fact, " " * lap) for lap in itertools.count() for fact in others)
    for number in itertools.count():
        fact, padding = (hot, "") if number in _STAMPEDE else next(cold)
        yield {
            "input": fact.question + padding,
            "tags": ["hot" if fact is hot else "cold"],
            "expect": {"retrieve.documents": {"contains": fact.document}},
        }


def not_shed(rows: "pd.DataFrame") -> int:
    """Errors other than a refusal that says why, within half a second."""
    errors = rows[rows["outcome"] == "error"]
    shed = errors["message"].astype(str).str.contains("Overloaded") & (errors["latency_ms"] < 500)
    return int((~shed).sum())
