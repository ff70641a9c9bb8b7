"""Drops the items that say what an earlier one said."""

import asyncio
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any

from stageflow import StageContext, StageKind, StageOutput

from stagestorm.stages._data.chunk import Chunk, Data
from stagestorm.stages._data.source import Source, bad_input, reader, require_count
from stagestorm.stages._wrapper import require

_WORK_A_TURN = 20_000
"""Characters read or shingles compared before other runs get the event loop."""

# Chinese, Japanese and Thai put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# `\w` leaves out the vowel signs of Indic scripts, without which different words look alike.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]+|[\u0900-\u0963\u0966-\u0dff])+")

_Shingles = frozenset[str]


def _own_text(item: object) -> object:
    return item.data if isinstance(item, Chunk) else item


class DeduplicationStage:
    """Keeps the first of each group of items that are the same, or nearly so.

        dedupe = DeduplicationStage(source="chunk.chunks", similarity=0.8)
        pipeline = pipeline.with_stage("dedupe", dedupe, "enrich", ("chunk",))

    The output has `items`, those kept, in order; the counts `exact` and `fuzzy`; and `duplicates`,
    which gives for each one dropped its `index`, the kept one that it is a duplicate `of`, their
    `similarity`, and its `kind`. The result is exact, with no sampling or hashing by chance.

    Args:
        source: Where the list of items is.
        similarity: Also drop an item that is at least this like one kept. It is the share of
            their shingles that the two have in common (Jaccard), whatever the case, spacing and
            punctuation. None drops only identical items.
        shingle_size: How many words in a row make a shingle.
        text: Gives the text or bytes of an item that is not text, bytes or a `Chunk`.
    """

    name = "dedupe"
    kind = StageKind.ENRICH

    def __init__(
        self,
        *,
        source: Source = "chunk.chunks",
        similarity: float | None = None,
        shingle_size: int = 3,
        text: Callable[[Any], object] = _own_text,
    ) -> None:
        is_share = isinstance(similarity, int | float) and 0 < similarity <= 1
        require(similarity is None or is_share, "similarity", similarity, "above 0 and up to 1")
        require_count("shingle_size", shingle_size)
        require(callable(text), "text", text, "a function of an item")
        self._read = reader(source)
        self._similarity = similarity
        self._shingle_size = shingle_size
        self._text = text

    async def execute(self, ctx: StageContext) -> StageOutput:
        items = self._read(ctx)
        if not isinstance(items, list | tuple):
            return bad_input("a list of items", items)
        pace, texts = _Pace(), []
        first_with: dict[Data, int] = {}
        for index, item in enumerate(items):
            if not isinstance(text := self._text(item), str | bytes):
                return bad_input(f"item {index} to be text, bytes or a Chunk, or `text` set", text)
            texts.append(text)
            first_with.setdefault(text, index)
            await pace.spend(10)
        near = await self._near(first_with, pace)
        kept, duplicates = [], []
        for index, text in enumerate(texts):
            first = first_with[text]
            of, similarity = near.get(first, (first, 1.0))
            if of == index:
                kept.append(items[index])
            else:
                kind = "exact" if of == first else "fuzzy"
                duplicates.append(
                    {"index": index, "of": of, "similarity": similarity, "kind": kind}
                )
        exact = sum(duplicate["kind"] == "exact" for duplicate in duplicates)
        fuzzy = len(duplicates) - exact
        return StageOutput.ok(items=kept, exact=exact, fuzzy=fuzzy, duplicates=duplicates)

    async def _near(self, texts: dict[Data, int], pace: "_Pace") -> dict[int, tuple[int, float]]:
        """For each text that is like an earlier one kept, the likest and how like it is.

        Two sets that are alike enough must share one of the rarest few shingles of each (prefix
        filtering). So only those are indexed, and text that all items share makes no candidates.
        """
        if (least := self._similarity) is None:
            return {}
        sets: dict[int, _Shingles] = {}
        counts: Counter[str] = Counter()
        for text, index in texts.items():
            if isinstance(text, str):
                sets[index] = _shingles(text, self._shingle_size)
                counts.update(sets[index])
                await pace.spend(len(text))
        near: dict[int, tuple[int, float]] = {}
        kept_with: defaultdict[str, list[int]] = defaultdict(list)
        for index, own in sets.items():
            # Ties go by the shingle itself, since every set must be put in one and the same order.
            by_rarity = sorted(sorted(own), key=counts.__getitem__)
            rarest = by_rarity[: len(own) - math.floor(least * len(own)) + 1]
            candidates = set(chain.from_iterable(kept_with.get(one, ()) for one in rarest))
            best = (index, 0.0)
            for other in sorted(candidates):
                shared = len(own & sets[other])
                similarity = shared / (len(own) + len(sets[other]) - shared)
                best = (other, similarity) if similarity > best[1] else best
                await pace.spend(len(own))
            if best[1] >= least:
                near[index] = best
            else:
                for shingle in rarest:
                    kept_with[shingle].append(index)
            await pace.spend(len(own))
        return near


class _Pace:
    def __init__(self) -> None:
        self._spent = 0

    async def spend(self, work: int) -> None:
        self._spent += work
        if self._spent > _WORK_A_TURN:
            self._spent = 0
            await asyncio.sleep(0)


def _shingles(text: str, size: int) -> _Shingles:
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    shifted = (words[shift:] for shift in range(min(size, len(words))))
    return frozenset(map(" ".join, zip(*shifted, strict=False)))
