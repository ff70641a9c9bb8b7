"""Notices that a vector index no longer fits its documents or its embedder."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from random import Random
from typing import Literal, NamedTuple

from stageflow import StageContext, StageKind, StageOutput

from stagestorm.stages._data.source import require_count
from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import describe, require

Vector = Sequence[float]

_AGAIN_AFTER_S = 1.0
"""An audit that could not be made is soon tried again, or one blip would last for `max_age_s`."""

_HINTS = {
    "embedder_changed": "Embed every document again, or go back to the embedder of the index.",
    "partly_reembedded": "Finish embedding the documents again, all with the embedder of queries.",
    "index_desynced": "Index the documents again from their source.",
    "drift_unknown": "Check that the index, the source and the embedder can be reached.",
}


class _Audit(NamedTuple):
    drift: dict[str, str]
    """What was found, by code."""
    checked: int = 0
    suspects: tuple[str, ...] = ()


class DriftDetectorStage:
    """Audits a sample of an index against the documents' source and the embedder of queries.

        drift = DriftDetectorStage(ids=all_ids, documents=read_texts, index=read_rows, embed=embed)
        pipeline = Pipeline().with_stage("drift", drift, "guard")

    A drifted index still gives neighbours, with likely scores, so a search alone cannot show it.
    The output has `in_sync`; `drift`, the codes of what was found; `checked`; and `suspects`, up
    to a sample of the ids at fault. Each audit checks them again, so a lucky draw clears nothing.

    Args:
        ids: Gives the ids to sample from: all of them, or for a large corpus a random few.
        documents: Gives the true text for each of some ids, leaving out those that do not exist.
        index: Gives the text and the vector that the index holds for each, likewise.
        embed: Gives a vector for each of some texts, as the index's documents should have.
        on_drift: `fail` the stage, or only `flag` it in the output, for a later stage to fall back.
        sample_size: How many ids an audit draws.
        min_similarity: The least cosine between a stored vector and a fresh one of the same text.
        max_age_s: How long an audit's result is used. Runs that need a new one share it.
        timeout_s: An audit that takes longer, or raises, finds `drift_unknown` for up to 1 s.
        clock: Gives the time in seconds.
        random: Draws the samples.
    """

    name = "drift"
    kind = StageKind.GUARD

    def __init__(
        self,
        *,
        ids: Callable[[], Awaitable[Sequence[str]]],
        documents: Callable[[list[str]], Awaitable[Mapping[str, str]]],
        index: Callable[[list[str]], Awaitable[Mapping[str, tuple[str, Vector]]]],
        embed: Callable[[list[str]], Awaitable[Sequence[Vector]]],
        on_drift: Literal["fail", "flag"] = "fail",
        sample_size: int = 32,
        min_similarity: float = 0.98,
        max_age_s: float = 10.0,
        timeout_s: float = 10.0,
        clock: Callable[[], float] = time.monotonic,
        random: Random | None = None,
    ) -> None:
        functions = {"ids": ids, "documents": documents, "index": index, "embed": embed}
        for name, function in functions.items():
            require(callable(function), name, function, "an async function")
        require(on_drift in ("fail", "flag"), "on_drift", on_drift, "fail or flag")
        require_count("sample_size", sample_size)
        require(0 < min_similarity < 1, "min_similarity", min_similarity, "between 0 and 1")
        require(max_age_s >= 0, "max_age_s", max_age_s, "0 or more")
        require(timeout_s > 0, "timeout_s", timeout_s, "above 0")
        self._ids, self._documents, self._index, self._embed = ids, documents, index, embed
        self._fails = on_drift == "fail"
        self._sample_size = sample_size
        self._min_similarity = min_similarity
        self._max_age_s = max_age_s
        self._timeout_s = timeout_s
        self._clock = clock
        self._random = random or Random()
        self._last = _Audit({})
        self._expires_at = -math.inf
        self._running: asyncio.Task[_Audit] | None = None

    async def execute(self, ctx: StageContext) -> StageOutput:
        audit = self._last
        if self._clock() >= self._expires_at:
            if self._running is None or self._running.done():
                self._running = asyncio.create_task(self._renew())
            # Shielded, or one run's cancellation would end the audit that others wait for.
            audit = await asyncio.shield(self._running)
        codes = list(audit.drift)
        found = {"drift": codes, "checked": audit.checked, "suspects": list(audit.suspects)}
        if codes and self._fails:
            message = " ".join(f"{code}: {said}." for code, said in audit.drift.items())
            return failure(message, code=codes[0], hint=_HINTS[codes[0]], **found)
        return StageOutput.ok({"in_sync": not codes, **found})

    async def _renew(self) -> _Audit:
        keeps_s = self._max_age_s
        try:
            async with asyncio.timeout(self._timeout_s):
                self._last = await self._audit()
        except Exception as error:
            said = f"the index could not be audited ({describe(error)})"
            self._last = _Audit({"drift_unknown": said}, suspects=self._last.suspects)
            keeps_s = min(keeps_s, _AGAIN_AFTER_S)
        self._expires_at = self._clock() + keeps_s
        return self._last

    async def _audit(self) -> _Audit:
        known = await self._ids()
        drawn = self._random.sample(known, min(self._sample_size, len(known)))
        ids = list(dict.fromkeys([*self._last.suspects, *drawn]))
        truth, held = (await self._documents(ids), await self._index(ids)) if ids else ({}, {})
        if not any(id in truth or id in held for id in ids):
            raise LookupError("`ids` gave nothing to check that the source or the index has")
        stale = [id for id in ids if truth.get(id) != (held[id][0] if id in held else None)]
        # The index's own text is embedded, so that an edit is not taken for another embedder.
        present = [id for id in ids if id in held]
        fresh = await self._embed([held[id][0] for id in present]) if present else []
        moved = [
            id
            for id, vector in zip(present, fresh, strict=True)
            if not _cosine(held[id][1], vector) >= self._min_similarity
        ]
        drift = {}
        if moved:
            code = "embedder_changed" if len(moved) == len(present) else "partly_reembedded"
            drift[code] = f"{len(moved)} of {len(present)} vectors checked are not this embedder's"
        if stale:
            drift["index_desynced"] = (
                f"{len(stale)} of {len(ids)} documents checked are out of step"
            )
        suspects = tuple(dict.fromkeys([*moved, *stale]))
        return _Audit(drift, len(ids), suspects[: self._sample_size])


def _cosine(one: Vector, other: Vector) -> float:
    """Zero or NaN, and so under any bound, for vectors that cannot be compared."""
    if len(one) != len(other) or not len(one):
        return 0.0
    lengths = math.hypot(*one), math.hypot(*other)
    if 0 in lengths:
        return float(lengths == (0, 0))
    return math.fsum(a * b for a, b in zip(one, other, strict=True)) / (lengths[0] * lengths[1])
