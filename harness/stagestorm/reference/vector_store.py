"""Searches documents in a Chroma server, through its REST API."""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import aiohttp

from stagestorm.reference.json_api import post
from stagestorm.reference.text import embed, keywords

_COLLECTIONS = "/api/v2/tenants/default_tenant/databases/default_database/collections"
_DIMENSIONS = 256
_SEEDING_TIMEOUT_S = 30
_CALL_TIMEOUT_S = 5
_CALL_EVERY_S = 0.06


class _Search(NamedTuple):
    vector: list[float]
    most: int
    found: asyncio.Future[list[str]]


class VectorStore:
    def __init__(self, session: aiohttp.ClientSession, collection_url: str) -> None:
        self._session = session
        self._url = collection_url
        self._waiting: list[_Search] = []
        self._calls: set[asyncio.Task[None]] = set()
        self._next_call_at = 0.0

    @classmethod
    async def seeded(
        cls, session: aiohttp.ClientSession, url: str, name: str, documents: Sequence[str]
    ) -> Self:
        """The collection `name`, holding `documents`. Any number of processes may call it at once.

        Each adds every document and Chroma ignores the ids that it has. Skipping this when the
        collection exists would let one process search while another is still filling it.
        """
        collections = url.rstrip("/") + _COLLECTIONS
        # Chroma's search is approximate. With room for a link from each document to every other,
        # and a search as wide as the corpus, it is exact: a wrong answer is never its doing.
        size = len(documents)
        index = {"space": "cosine", "max_neighbors": size // 2, "ef_search": size}
        settings = {"name": name, "get_or_create": True, "configuration": {"hnsw": index}}
        rows = {
            "ids": [str(number) for number in range(size)],
            "documents": documents,
            "embeddings": [_vector(document) for document in documents],
        }
        async with asyncio.timeout(_SEEDING_TIMEOUT_S):
            collection = await post(session, collections, settings)
            collection_url = f"{collections}/{collection['id']}"
            await post(session, f"{collection_url}/add", rows)
        return cls(session, collection_url)

    async def search(self, question: str, count: int) -> list[str]:
        """The `count` documents nearest to the question, nearest first.

        Searches that come close together share one call. Most of Chroma's cost is for each call,
        not for each question, and the demo has two cores for everything.
        """
        found: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Search(_vector(question), count, found))
        if len(self._waiting) == 1:
            call = asyncio.create_task(self._call_soon())
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
        return await found

    async def _call_soon(self) -> None:
        await asyncio.sleep(self._next_call_at - time.monotonic())
        self._next_call_at = time.monotonic() + _CALL_EVERY_S
        searches, self._waiting = self._waiting, []
        query = {
            "query_embeddings": [search.vector for search in searches],
            "n_results": max(search.most for search in searches),
            "include": ["documents"],
        }
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                reply = await post(self._session, f"{self._url}/query", query)
            for search, documents in zip(searches, reply["documents"], strict=True):
                if not search.found.done():
                    search.found.set_result(documents[: search.most])
        except Exception as error:
            for search in searches:
                if not search.found.done():
                    search.found.set_exception(error)


def _vector(text: str) -> list[float]:
    return embed(keywords(text), _DIMENSIONS)
