"""A Chroma collection that the missions on filters and drift read and write."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import aiohttp

from stagestorm.reference.json_api import post

_COLLECTIONS = "/api/v2/tenants/default_tenant/databases/default_database/collections"


class Collection:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url

    @classmethod
    async def named(cls, session: aiohttp.ClientSession, name: str, size: int) -> Self:
        """On the server at CHROMA_URL, with a search that is exact for `size` documents."""
        url = os.environ["CHROMA_URL"].rstrip("/") + _COLLECTIONS
        index = {"space": "cosine", "max_neighbors": size, "ef_search": 2 * size}
        settings = {"name": name, "get_or_create": True, "configuration": {"hnsw": index}}
        return cls(session, f"{url}/{(await post(session, url, settings))['id']}")

    async def call(self, action: str, **body: object) -> Any:
        return await post(self._session, f"{self._url}/{action}", body)

    async def put(
        self, texts: Mapping[str, str], vectors: Sequence[Sequence[float]], **more: object
    ) -> None:
        await self.call(
            "upsert", ids=list(texts), documents=list(texts.values()), embeddings=vectors, **more
        )
