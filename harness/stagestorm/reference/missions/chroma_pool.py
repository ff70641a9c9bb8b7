"""Chroma behind a small pool of connections, for the missions on retrieval."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from stageflow import StageContext, StageOutput

from stagestorm.reference.corpus import FACTS
from stagestorm.reference.json_api import post
from stagestorm.reference.missions.provider import address
from stagestorm.reference.vector_store import VectorStore, _vector

POOL_SIZE = 2
DOCUMENTS = [fact.document for fact in FACTS]


class PooledSearch(VectorStore):
    """Makes one call for each search, which holds a connection until it ends or is cancelled."""

    async def search(self, question: str, count: int) -> list[str]:
        query = {
            "query_embeddings": [_vector(question)],
            "n_results": count,
            "include": ["documents"],
        }
        reply = await post(self._session, f"{self._url}/query", query)
        return list(reply["documents"][0])

    async def execute(self, ctx: StageContext) -> StageOutput:
        return StageOutput.ok(documents=await self.search(ctx.snapshot.input_text or "", 3))


@asynccontextmanager
async def pooled_search(variable: str) -> AsyncIterator[PooledSearch]:
    """A stage that searches the corpus in the Chroma server that `variable` names."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=POOL_SIZE)) as session:
        yield await PooledSearch.seeded(session, address(variable), "support-desk", DOCUMENTS)
