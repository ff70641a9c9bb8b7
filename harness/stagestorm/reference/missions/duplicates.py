"""The pipeline of enrich-009, which cuts a document with overlap and drops repeated chunks."""

import itertools
from collections.abc import Iterator
from random import Random
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.missions.prose import prose, word
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import Chunk, ChunkingStage, DeduplicationStage

_SIZE, _OVERLAP = 420, 49
_STEP = _SIZE - _OVERLAP
_FOOTER = " Printed from the handbook, and valid for a day. "
_WORDS = (_STEP - len(_FOOTER) + 1) // 7
"""How many words of six letters fit between two footers."""


def build(variant: str = "hardened") -> Pipeline:
    fragile = is_fragile(variant)
    chunk = _chunk_by_division if fragile else ChunkingStage(_SIZE, "fixed", _OVERLAP)
    dedupe = _drop_neighbours if fragile else DeduplicationStage(similarity=0.8)
    return Pipeline.from_stages(
        stage("chunk", chunk, "transform"),
        stage("dedupe", dedupe, "enrich", after="chunk"),
        name=f"duplicates-{variant}",
    )


async def _chunk_by_division(ctx: StageContext) -> StageOutput:
    """Forgets that the first chunk repeats nothing, and so miscounts the chunks at the end."""
    text = ctx.snapshot.input_text or ""
    starts = [index * _STEP for index in range(max(1, len(text) // _STEP))]
    chunks = [
        Chunk(index, start, min(start, _OVERLAP), text[start : start + _SIZE], checksum=0)
        for index, start in enumerate(starts)
    ]
    return StageOutput.ok(chunks=chunks)


async def _drop_neighbours(ctx: StageContext) -> StageOutput:
    """As `uniq` does: only a chunk that is just the same as the one before it."""
    chunks = ctx.inputs.require_from("chunk", "chunks")
    kept = [next(same) for _, same in itertools.groupby(chunks, lambda chunk: chunk.data)]
    return StageOutput.ok(items=kept, exact=len(chunks) - len(kept), fuzzy=0)


def cases(seed: int) -> Iterator[dict[str, Any]]:
    """Documents whose counts are known from how they were made, not from another chunker."""
    random = Random(seed)
    stock = prose(random, 100_000)
    while True:
        count = random.randint(2, 16)
        new_in_last = random.choice([1, _OVERLAP, random.randint(1, _STEP), _STEP])
        size, start = _SIZE + (count - 2) * _STEP + new_in_last, random.randrange(90_000)
        yield _case("overlap", stock[start : start + size], count, list(range(count)), 0, 0)
        yield _paged(random, "exact", ["copy"] * random.randint(1, 4))
        yield _paged(random, "fuzzy", random.choices(["edited", "shouted"], k=random.randint(1, 4)))
        yield _paged(random, "distinct", ["half"] * random.randint(1, 4))
        yield _paged(random, "mixed", ["copy", "edited", "shouted", "half"])


def _paged(random: Random, tag: str, changes: list[str]) -> dict[str, Any]:
    """Each page is one chunk, and the footer between two pages is their overlap.

    One word changed leaves a page about 0.9 like its original, and half of them about 0.4.
    """
    originals = [[word(random, 3) for _ in range(_WORDS)] for _ in range(random.randint(5, 10))]
    pages = [(words, True) for words in originals]
    for change, words in zip(changes, random.sample(originals, len(changes)), strict=True):
        at = random.randrange(_WORDS)
        page = {
            "copy": words,
            "shouted": [one.upper() for one in words],
            "edited": [*words[:at], "edited", *words[at + 1 :]],
            "half": [*words[: _WORDS // 2], *(word(random, 3) for _ in words[_WORDS // 2 :])],
        }[change]
        later = random.randint(pages.index((words, True)) + 1, len(pages))
        pages.insert(later, (page, change == "half"))
    bodies = (" ".join(words).ljust(_STEP - len(_FOOTER)) for words, _ in pages)
    text = _FOOTER.join(["", *bodies, ""])
    kept = [index for index, (_, is_kept) in enumerate(pages) if is_kept]
    exact = changes.count("copy")
    return _case(tag, text, len(pages), kept, exact, len(pages) - len(kept) - exact)


def _case(
    tag: str, text: str, count: int, kept: list[int], exact: int, fuzzy: int
) -> dict[str, Any]:
    expect = {"chunk.chunks": {"length": count}, "dedupe.exact": exact, "dedupe.fuzzy": fuzzy}
    return {"input": text, "metadata": {"kept": kept}, "expect": expect, "tags": [tag]}


async def check(input: str, output: dict[str, Any], metadata: dict[str, Any]) -> str | bool:
    chunks = output["chunk"]["chunks"]
    if [chunk.overlap for chunk in chunks] != [0] + [_OVERLAP] * (len(chunks) - 1):
        return f"every chunk but the first has an overlap of {_OVERLAP}"
    for before, after in itertools.pairwise(chunks):
        if len(before.data) != _SIZE or before.data[-_OVERLAP:] != after.data[:_OVERLAP]:
            return f"chunk {after.index} repeats the last {_OVERLAP} characters of a full chunk"
    if "".join(chunk.data[chunk.overlap :] for chunk in chunks) != input:
        return "the chunks, less their overlaps, are the document"
    if output["dedupe"]["items"] != [chunks[index] for index in metadata["kept"]]:
        return f"the chunks kept are {metadata['kept']}"
    return True
