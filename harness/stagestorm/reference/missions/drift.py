"""The pipeline of enrich-002, which answers from four indexes in Chroma, with its cases.

Three of the indexes drift during the load, each in its own way, and are repaired later. A case
brings that about, through the stage `operate`, which tells the rest of the pipeline nothing.
"""

import itertools
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from random import Random
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.corpus import FACTS
from stagestorm.reference.json_api import open_session
from stagestorm.reference.keyword_index import KeywordIndex
from stagestorm.reference.missions.collection import Collection
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.reference.text import embed, keywords
from stagestorm.stages import DriftDetectorStage
from stagestorm.stages.events import FALLBACK_USED

_FACTS = FACTS[:50]
_DOCUMENTS = {str(number): fact.document for number, fact in enumerate(_FACTS)}
_DIMENSIONS = 128
_DRIFTS = {
    "steady": None,
    "new-embedder": "embedder_changed",
    "desynced": "index_desynced",
    "half-embedded": "partly_reembedded",
}
_ROUNDS = {"healthy": 10, "onset": 35, "drifted": 20, "repair": 35, "repaired": 20}
"""The plan's phases, in rounds of one question to each index. It sends ten rounds a second."""
_OPERATING_ROUND = 8
"""Not the first, or on a slow machine it would overtake the last questions of the phase before."""


class _Index:
    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._model = "v1"

    async def embed(self, texts: Iterable[str], model: str = "") -> list[list[float]]:
        """Two models give vectors of one size that have nothing to do with each other."""
        marked = ([f"{model or self._model} {word}" for word in keywords(text)] for text in texts)
        return [embed(words, _DIMENSIONS) for words in marked]

    async def read(self, ids: list[str]) -> dict[str, tuple[str, list[float]]]:
        rows = await self._collection.call("get", ids=ids, include=["documents", "embeddings"])
        held = zip(rows["documents"], rows["embeddings"], strict=True)
        return dict(zip(rows["ids"], held, strict=True))

    async def nearest(self, question: str) -> str:
        query = {"query_embeddings": await self.embed([question]), "n_results": 1}
        found = await self._collection.call("query", **query, include=["documents"])
        return str(found["documents"][0][0])

    async def write(self, texts: dict[str, str], model: str = "") -> None:
        await self._collection.put(texts, await self.embed(texts.values(), model))

    async def operate(self, operation: str) -> None:
        ids = list(_DOCUMENTS)
        if operation == "new-embedder":
            self._model = "v2"
        elif operation == "half-embedded":
            await self.write({id: _DOCUMENTS[id] for id in ids[::2]}, model="v2")
        elif operation == "desynced":
            # As if restored from an old backup, which lacks some documents and has others outdated.
            await self.write({id: re.sub(r"\d+", "1", _DOCUMENTS[id]) for id in ids[::3]})
            await self._collection.call("delete", ids=ids[1::3])
        elif operation == "repair":
            await self.write(_DOCUMENTS)


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline, using Chroma at CHROMA_URL. It needs one actor, which holds the embedders."""
    fragile = is_fragile(variant)
    async with open_session() as session:
        indexes = {}
        for name in _DRIFTS:
            indexes[name] = _Index(await Collection.named(session, name, len(_DOCUMENTS)))
            await indexes[name].write(_DOCUMENTS)
        detectors = {name: _detector(index) for name, index in indexes.items()}
        by_keyword = KeywordIndex(list(_DOCUMENTS.values()))

        async def operate(ctx: StageContext) -> None:
            if operation := ctx.snapshot.metadata.get("operation"):
                await indexes[ctx.snapshot.metadata["index"]].operate(operation)

        async def audit(ctx: StageContext) -> StageOutput:
            return await detectors[ctx.snapshot.metadata["index"]].execute(ctx)

        async def retrieve(ctx: StageContext) -> StageOutput:
            question = ctx.snapshot.input_text or ""
            if ctx.inputs.require_from("drift", "in_sync"):
                index = indexes[ctx.snapshot.metadata["index"]]
                return StageOutput.ok(document=await index.nearest(question))
            ctx.try_emit_event(FALLBACK_USED, {"stage": ctx.stage_name, "tier": "keywords"})
            return StageOutput.ok(document=by_keyword.search(question, 1)[0])

        async def compare_sizes(ctx: StageContext) -> StageOutput:
            """The usual precaution, which all three kinds of drift get past."""
            [vector] = await indexes[ctx.snapshot.metadata["index"]].embed(["probe"])
            return StageOutput.ok(in_sync=len(vector) == _DIMENSIONS)

        yield Pipeline.from_stages(
            stage("operate", operate, "work"),
            stage("drift", compare_sizes if fragile else audit, "guard", after="operate"),
            stage("retrieve", retrieve, "enrich", after="drift"),
            name=f"drift-{variant}",
        )


def _detector(index: _Index) -> DriftDetectorStage:
    async def ids() -> list[str]:
        return list(_DOCUMENTS)

    async def documents(ids: list[str]) -> dict[str, str]:
        return {id: _DOCUMENTS[id] for id in ids}

    return DriftDetectorStage(
        ids=ids,
        documents=documents,
        index=index.read,
        embed=index.embed,
        on_drift="flag",
        sample_size=20,
        max_age_s=0.3,
    )


def cases(seed: int) -> Iterator[dict[str, Any]]:
    random = Random(seed)
    for phase, rounds in _ROUNDS.items():
        for round, (name, code) in itertools.product(range(rounds), _DRIFTS.items()):
            fact, metadata = random.choice(_FACTS), {"index": name}
            if round == _OPERATING_ROUND and code and phase in ("onset", "repair"):
                metadata["operation"] = name if phase == "onset" else "repair"
            right: dict[str, Any] = {"retrieve.document": fact.document}
            yield {
                "input": fact.question,
                "metadata": metadata,
                "expect": right,
                "expect_degraded": right | ({"drift.drift": [code]} if phase == "drifted" else {}),
                "tags": [name],
            }
