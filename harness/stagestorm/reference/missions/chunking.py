"""The pipeline of transform-005: cuts a payload up, sends the chunks over a bad link, joins them.

Its cases and checks are in `chunking_cases.py`.
"""

import asyncio
import base64
import json
import logging
from dataclasses import replace
from random import Random
from typing import Any, Final

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.missions.meter import Execute, metered
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import Chunk, ChunkAssemblerStage, ChunkingStage, ChunkManifest

CHUNK_SIZE = 1000
STRATEGIES: Final = ("fixed", "semantic", "recursive", "hierarchical")

_log = logging.getLogger(__name__)


def build(variant: str = "hardened", transit_s: float = 1.2) -> Pipeline:
    """Each payload's chunks are under way for `transit_s`, so that many are held at once."""
    chunk, assemble = (_chunk_loosely, _assemble_anyway) if is_fragile(variant) else _hardened()

    async def send(ctx: StageContext) -> StageOutput:
        await asyncio.sleep(transit_s)
        sent = ctx.inputs.require_from("chunk", "chunks")
        return StageOutput.ok(chunks=_damaged(sent, ctx.snapshot.metadata))

    return Pipeline.from_stages(
        stage("read", _read, "transform"),
        stage("chunk", metered(chunk), "transform", after="read"),
        stage("send", send, "work", after="chunk"),
        stage("assemble", metered(assemble), "transform", after=["chunk", "send"]),
        name=f"chunking-{variant}",
    )


def decoded(text: str, format: str) -> Any:
    """A case's input is always text. This is the payload that it stands for."""
    if format == "binary":
        return base64.b64decode(text)
    return json.loads(text) if format == "json-value" else text


async def _read(ctx: StageContext) -> StageOutput:
    text, format = ctx.snapshot.input_text or "", ctx.snapshot.metadata["format"]
    return StageOutput.ok(payload=decoded(text, format))


def _damaged(sent: list[Chunk], metadata: dict[str, Any]) -> list[Chunk]:
    chunks, damage, random = list(sent), metadata.get("damage"), Random(metadata["seed"])
    if damage == "reordered":
        chunks.append(random.choice(chunks))
        random.shuffle(chunks)
    elif damage == "dropped":
        del chunks[random.choice([0, random.randrange(len(chunks)), -1])]
    elif damage == "corrupted":
        hit = random.randrange(len(chunks))
        data = chunks[hit].data
        if isinstance(data, bytes):
            chunks[hit] = replace(chunks[hit], data=bytes([data[0] ^ 1]) + data[1:])
        else:
            chunks[hit] = replace(chunks[hit], data=chr(ord(data[0]) ^ 1) + data[1:])
    return chunks


def _hardened() -> tuple[Execute, Execute]:
    cutters = {name: ChunkingStage(CHUNK_SIZE, name, source="read.payload") for name in STRATEGIES}
    strict = ChunkAssemblerStage(source="send.chunks")
    lenient = ChunkAssemblerStage(source="send.chunks", allow_partial=True)

    async def chunk(ctx: StageContext) -> StageOutput:
        return await cutters[ctx.snapshot.metadata["strategy"]].execute(ctx)

    async def assemble(ctx: StageContext) -> StageOutput:
        return await (lenient if ctx.snapshot.metadata.get("partial") else strict).execute(ctx)

    return chunk, assemble


async def _chunk_loosely(ctx: StageContext) -> StageOutput:
    """Goes on to the end of the word rather than cut it, and so past the chunk's size."""
    payload = ctx.inputs.require_from("read", "payload")
    is_json = isinstance(payload, list | dict)
    data: Any = json.dumps(payload, separators=(",", ":")) if is_json else payload
    space = " " if isinstance(data, str) else b" "
    chunks: list[Chunk] = []
    start = 0
    while start < len(data):
        end = start + CHUNK_SIZE
        if ctx.snapshot.metadata["strategy"] != "fixed":
            end = data.find(space, end) + 1 or len(data)
        chunks.append(Chunk(len(chunks), start, 0, data[start:end], checksum=0))
        start = end
    manifest = ChunkManifest(
        "binary" if isinstance(data, bytes) else "text", len(data), len(chunks), ""
    )
    return StageOutput.ok(
        chunks=chunks, manifest=replace(manifest, format="json") if is_json else manifest
    )


async def _assemble_anyway(ctx: StageContext) -> StageOutput:
    manifest = ctx.inputs.require_from("chunk", "manifest")
    arrived = {chunk.index: chunk.data for chunk in ctx.inputs.require_from("send", "chunks")}
    if len(arrived) < manifest.count:
        _log.warning("%d of %d chunks arrived", len(arrived), manifest.count)
    empty: Any = b"" if manifest.format == "binary" else ""
    payload = empty.join(arrived[index] for index in sorted(arrived))
    value = json.loads(payload) if manifest.format == "json" else payload
    return StageOutput.ok(payload=value, complete=True, gaps=[])
