"""Puts chunks together again, or says which are missing or damaged."""

import asyncio
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar, get_args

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
from stagestorm.stages._data.source import Source, bad_input, reader
from stagestorm.stages._failure import failure
from stagestorm.stages.events import FALLBACK_USED

_MAX_NAMED = 20
_BLOCKS = 32
_Record = TypeVar("_Record", Chunk, ChunkManifest)


class ChunkAssemblerStage:
    """Gives back the payload that a `ChunkingStage` cut, or fails.

        assemble = ChunkAssemblerStage(source="download.chunks", manifest="chunk.manifest")
        pipeline = pipeline.with_stage("assemble", assemble, "transform", ("chunk", "download"))

    Chunks may come in any order, and more than once. They and the manifest may be the mappings
    that `dataclasses.asdict` makes. The output has `payload`, `complete` and `gaps`.

    Args:
        validate_checksums: Whether each chunk and the whole must be as they were cut. Turn it off
            for chunks whose data you have changed. Missing chunks are noticed either way.
        allow_partial: Whether to join what is left when chunks are missing or damaged. `complete`
            is then false, `gaps` has the start and end of each hole, and JSON stays as text.
        source: Where the chunks are.
        manifest: Where their manifest is.
    """

    name = "assemble"
    kind = StageKind.TRANSFORM

    def __init__(
        self,
        validate_checksums: bool = True,
        *,
        allow_partial: bool = False,
        source: Source = "chunk.chunks",
        manifest: Source = "chunk.manifest",
    ) -> None:
        self._validates = validate_checksums
        self._allows_partial = allow_partial
        self._read_chunks = reader(source)
        self._read_manifest = reader(manifest, "manifest")

    async def execute(self, ctx: StageContext) -> StageOutput:
        given, stated = self._read_chunks(ctx), self._read_manifest(ctx)
        manifest = _record(ChunkManifest, stated)
        if manifest is None or not _is_manifest(manifest):
            return bad_input("the manifest that a ChunkingStage made", stated)
        if not isinstance(given, list | tuple):
            return bad_input("a list of chunks", given)
        sound, damaged = await self._sort_out(given, manifest)
        if len(sound) < manifest.count and not (self._allows_partial and sound):
            return _incomplete(manifest, sound, damaged)
        chunks = [sound[index] for index in sorted(sound)]
        payload = _joined(chunks, manifest.format)
        if len(chunks) == manifest.count:
            return await self._whole(payload, manifest)
        ctx.try_emit_event(FALLBACK_USED, {"stage": ctx.stage_name, "tier": "partial"})
        return StageOutput.ok(payload=payload, complete=False, gaps=_gaps(chunks, manifest))

    async def _sort_out(
        self, given: Sequence[object], manifest: ChunkManifest
    ) -> tuple[dict[int, Chunk], set[int]]:
        """The sound chunks by index, and the indexes that damaged ones claim."""
        sound: dict[int, Chunk] = {}
        damaged: set[int] = set()
        disputed: set[int] = set()
        for seen, item in enumerate(given, 1):
            if seen % CHUNKS_A_TURN == 0:
                await asyncio.sleep(0)
            chunk = _record(Chunk, item)
            if chunk is None or type(chunk.index) is not int:
                continue
            if not self._is_sound(chunk, manifest):
                damaged.add(chunk.index)
            elif sound.setdefault(chunk.index, chunk).data != chunk.data:
                disputed.add(chunk.index)
        for index in disputed:
            del sound[index]
        return sound, damaged | disputed

    def _is_sound(self, chunk: Chunk, manifest: ChunkManifest) -> bool:
        return (
            0 <= chunk.index < manifest.count
            and type(chunk.start) is type(chunk.overlap) is int
            and isinstance(chunk.data, bytes if manifest.format == "binary" else str)
            and (not self._validates or chunk.checksum == _checksum(chunk, manifest))
        )

    async def _whole(self, payload: Data, manifest: ChunkManifest) -> StageOutput:
        hint = "Cut the payload again."
        if self._validates and (found := await payload_checksum(payload)) != manifest.checksum:
            message = "The chunks together do not match the checksum in their manifest."
            detail = {"expected": manifest.checksum, "found": found}
            return failure(message, code="checksum_mismatch", hint=hint, **detail)
        try:
            value = json.loads(payload) if manifest.format == "json" else payload
        except (ValueError, RecursionError) as error:
            message = f"The chunks together are no longer JSON: {error}."
            return failure(message, code="chunk_corrupt", hint=hint)
        return StageOutput.ok(payload=value, complete=True, gaps=[])


def _record(kind: type[_Record], value: object) -> _Record | None:
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping):
        return None
    try:
        return kind(**{key: value[key] for key in kind.__match_args__ if key in value})
    except TypeError:
        return None


def _is_manifest(manifest: ChunkManifest) -> bool:
    return (
        manifest.format in get_args(Format)
        and type(manifest.count) is type(manifest.size) is int
        and min(manifest.size, 1) <= manifest.count <= manifest.size
        and manifest.count >= 0
    )


def _checksum(chunk: Chunk, manifest: ChunkManifest) -> int:
    return chunk_checksum(manifest.checksum, chunk.index, chunk.start, chunk.overlap, chunk.data)


def _joined(chunks: list[Chunk], format: Format) -> Data:
    # Trimming an overlap copies the chunk, so one `join` of them all would hold the payload twice.
    pieces: Iterator[Any] = _new_parts(chunks)
    if format == "binary":
        buffer = io.BytesIO()
        buffer.writelines(pieces)
        return buffer.getvalue()
    if not any(chunk.overlap for chunk in chunks):
        return "".join(pieces)
    # CPython appends to text in place. Where it does not, there are only so many copies.
    text, in_a_block = "", len(chunks) // _BLOCKS + 1
    for _ in range(_BLOCKS):
        text += "".join(islice(pieces, in_a_block))
    return text


def _new_parts(chunks: list[Chunk]) -> Iterator[Data]:
    last: Chunk | None = None
    for chunk in chunks:
        if last is None:
            yield chunk.data
        elif last.index == chunk.index - 1:
            yield chunk.data[chunk.overlap :]
        else:
            yield chunk.data[max(0, last.start + len(last.data) - chunk.start) :]
        last = chunk


def _gaps(chunks: list[Chunk], manifest: ChunkManifest) -> list[tuple[int, int]]:
    ends = [0, *(chunk.start + len(chunk.data) for chunk in chunks)]
    starts = [*(chunk.start for chunk in chunks), manifest.size]
    return [(end, start) for end, start in zip(ends, starts, strict=True) if end < start]


def _incomplete(manifest: ChunkManifest, sound: dict[int, Chunk], damaged: set[int]) -> StageOutput:
    corrupt = sorted(index for index in damaged - sound.keys() if 0 <= index < manifest.count)
    absent = (i for i in range(manifest.count) if i not in sound and i not in damaged)
    missing = list(islice(absent, _MAX_NAMED))
    counts = {"corrupt": len(corrupt), "missing": manifest.count - len(sound) - len(corrupt)}
    named = {"corrupt": corrupt[:_MAX_NAMED], "missing": missing}
    said = " and ".join(
        f"{count:,} {state} ({', '.join(map(str, named[state]))}{', …' * (count > _MAX_NAMED)})"
        for state, count in counts.items()
        if count
    )
    return failure(
        f"The payload cannot be assembled. Of {manifest.count:,} chunks, it has {said}.",
        code="chunk_corrupt" if corrupt else "chunk_missing",
        hint="Fetch those chunks again, or set allow_partial to go on without them.",
        **named,
    )
