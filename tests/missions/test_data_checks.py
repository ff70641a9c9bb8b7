"""The data missions' checks, against flaws that their fragile pipelines do not have."""

import asyncio
from itertools import islice

import pytest

from stagestorm.reference.missions import batches, chunking, chunking_cases
from stagestorm.stages import ChunkingStage, IdempotentBatchStage


async def complaint(pipeline, check, case):
    """True if the check holds, and None if the pipeline failed."""
    text, metadata = case.get("input") or case["turns"][0], case.get("metadata")
    try:
        results = await pipeline.run(input_text=text, metadata=metadata)
    except Exception:
        return None
    output = {name: result.data for name, result in results.items()}
    return await (check(text, output, metadata) if metadata else check(text, output))


@pytest.mark.parametrize("forgets", [False, True])
def test_a_batch_that_failed_must_not_be_paid_again_once_corrected(monkeypatch, forgets):
    class Stage(IdempotentBatchStage):
        async def execute(self, ctx):
            output = await super().execute(ctx)
            if forgets and output.error:
                self._done.clear()
            return output

    monkeypatch.setattr(batches, "IdempotentBatchStage", Stage)
    monkeypatch.setattr(batches, "BANK", batches.Bank())
    pipeline = batches.build()
    said = {
        case["tags"][0]: asyncio.run(complaint(pipeline, batches.check, case))
        for case in islice(batches.cases(8), 6)
    }
    assert said.pop("hopeless") is None
    assert {tag for tag in said if said[tag] is not True} == ({"corrected"} if forgets else set())


def test_a_chunker_that_holds_copies_of_the_payload_is_caught(monkeypatch):
    class Stage(ChunkingStage):
        async def execute(self, ctx):
            self.copies = [bytearray(1_000_000) for _ in range(2)]
            return await super().execute(ctx)

    monkeypatch.setattr(chunking, "ChunkingStage", Stage)
    metadata = {"strategy": "fixed", "format": "text", "meter": "memory", "seed": 0}
    case = {"input": "x" * 1_000_000, "metadata": metadata}
    said = asyncio.run(complaint(chunking.build(transit_s=0), chunking_cases.check, case))
    assert "times a payload of 1.0 MB" in said
