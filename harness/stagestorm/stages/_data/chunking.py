"""Cuts text, JSON or bytes into chunks that can be put together again."""

import asyncio
import json
from collections.abc import Iterator
from typing import get_args

from stageflow import StageContext, StageKind, StageOutput

from stagestorm.stages._data.chunk import (
    CHUNKS_A_TURN,
    Chunk,
    ChunkManifest,
    Data,
    Format,
    chunk_checksum,
    payload_checksum,
)
from stagestorm.stages._data.cuts import ChunkSpan, Strategy, levels_for, spans
from stagestorm.stages._data.source import Source, bad_input, input_text, reader, require_count
from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import describe, require


class ChunkingStage:
    """Cuts a payload into chunks, none of which is longer than `chunk_size`.

        chunk = ChunkingStage(chunk_size=500, strategy="recursive", overlap=50)
        pipeline = Pipeline().with_stage("chunk", chunk, "transform")

    The payload is text, bytes, or a dict or list, which is cut as compact JSON. The output has
    `chunks` and their `manifest`, and if hierarchical, `parents`: the start and end of each.

    Args:
        chunk_size: The most characters in a chunk, or bytes for bytes, its overlap included.
        strategy: `fixed` cuts at exactly `chunk_size`. `semantic` packs whole sentences.
            `recursive` cuts at a paragraph if it can, or else a line, a sentence or a word.
            `hierarchical` cuts so into parents, and each parent into chunks.
        overlap: How much of each chunk's end the next repeats, if they have the same parent.
        source: Where the payload is. By default, the run's input text.
        parent_size: The longest parent. By default, four times `chunk_size`.
        max_chunks: A payload that needs more fails.
    """

    name = "chunk"
    kind = StageKind.TRANSFORM

    def __init__(
        self,
        chunk_size: int = 1000,
        strategy: Strategy = "fixed",
        overlap: int = 0,
        *,
        source: Source = input_text,
        parent_size: int | None = None,
        max_chunks: int = 100_000,
    ) -> None:
        require_count("chunk_size", chunk_size)
        strategies = get_args(Strategy)
        require(strategy in strategies, "strategy", strategy, f"one of {', '.join(strategies)}")
        require_count("overlap", overlap, least=0)
        require(overlap < chunk_size, "overlap", overlap, f"less than chunk_size ({chunk_size})")
        if parent_size is not None:
            wanted = "left out unless the strategy is hierarchical"
            require(strategy == "hierarchical", "parent_size", parent_size, wanted)
            require_count("parent_size", parent_size, least=chunk_size)
        require_count("max_chunks", max_chunks)
        self._size = chunk_size
        self._strategy = strategy
        self._overlap = overlap
        self._read = reader(source)
        self._parent_size = parent_size or 4 * chunk_size
        self._max_chunks = max_chunks

    async def execute(self, ctx: StageContext) -> StageOutput:
        payload = self._read(ctx)
        if isinstance(payload, str):
            return await self._cut(payload, "text")
        if isinstance(payload, bytes | bytearray | memoryview):
            return await self._cut(bytes(payload), "binary")
        if not isinstance(payload, dict | list):
            return bad_input("text, bytes, a dict or a list", payload)
        try:
            text = json.dumps(payload, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            hint = "Serialise it yourself, and pass text or bytes."
            message = f"The payload cannot be written as JSON: {describe(error)}."
            return failure(message, code="bad_input", hint=hint, type=type(payload).__name__)
        return await self._cut(text, "json")

    async def _cut(self, payload: Data, format: Format) -> StageOutput:
        whole = await payload_checksum(payload)
        chunks: list[Chunk] = []
        parents: list[tuple[int, int]] = []
        for index, (start, end, overlap) in enumerate(self._spans(payload, format, parents)):
            if index == self._max_chunks:
                message = f"A payload of size {len(payload):,} needs over {index:,} chunks."
                hint = "Raise chunk_size or max_chunks, or lower overlap."
                return failure(message, code="too_many_chunks", hint=hint, size=len(payload))
            data = payload[start:end]
            checksum = chunk_checksum(whole, index, start, overlap, data)
            parent = len(parents) - 1 if parents else None
            chunks.append(Chunk(index, start, overlap, data, checksum, parent))
            if len(chunks) % CHUNKS_A_TURN == 0:
                await asyncio.sleep(0)
        manifest = ChunkManifest(format, len(payload), len(chunks), whole)
        if self._strategy == "hierarchical":
            return StageOutput.ok(chunks=chunks, manifest=manifest, parents=parents)
        return StageOutput.ok(chunks=chunks, manifest=manifest)

    def _spans(
        self, payload: Data, format: Format, parents: list[tuple[int, int]]
    ) -> Iterator[ChunkSpan]:
        """Adds each parent to `parents` just before its first span."""
        levels = levels_for(self._strategy, format)
        if self._strategy != "hierarchical":
            yield from spans(payload, 0, len(payload), self._size, self._overlap, levels)
            return
        for start, end, _ in spans(payload, 0, len(payload), self._parent_size, 0, levels):
            parents.append((start, end))
            yield from spans(payload, start, end, self._size, self._overlap, levels)
