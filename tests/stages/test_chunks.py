import asyncio
import json
import tracemalloc
from dataclasses import asdict, replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stageflow import Pipeline, StageStatus
from stageflow.testing import create_test_stage_context

from stagestorm.stages import ChunkAssemblerStage, ChunkingStage

STRATEGIES = ["fixed", "semantic", "recursive", "hierarchical"]
CTX = create_test_stage_context()


def run(stage, ctx=CTX):
    """With no event loop, which would cost more than the stage does."""
    call = stage.execute(ctx)
    try:
        while True:
            call.send(None)
    except StopIteration as done:
        return done.value


def cut(payload, *args, **options):
    return run(ChunkingStage(*args, source=lambda ctx: payload, **options)).data


def assemble(chunks, manifest, ctx=CTX, **options):
    stage = ChunkAssemblerStage(source=lambda ctx: chunks, manifest=lambda ctx: manifest, **options)
    return run(stage, ctx)


def texts(payload, *args, **options):
    return [chunk.data for chunk in cut(payload, *args, **options)["chunks"]]


PIECES = ["a", "word", " ", ". ", "\n", "\n\n", "\r\n", "},", "é", "漢。", "🙂", "\ud800", "\0"]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=80).map("".join)
FLAT = TEXT | st.binary(min_size=1, max_size=200)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXT
JSON = st.lists(SCALARS | st.dictionaries(TEXT, SCALARS, max_size=3), max_size=4)
SETTINGS = st.integers(1, 40).flatmap(
    lambda size: st.tuples(st.just(size), st.sampled_from(STRATEGIES), st.integers(0, size - 1))
)


@given(FLAT | JSON, SETTINGS, st.randoms(use_true_random=True))
def test_any_payload_comes_back_from_shuffled_and_repeated_chunks(payload, settings, random):
    made = cut(payload, *settings)
    chunks = made["chunks"] + random.choices(made["chunks"], k=2)
    random.shuffle(chunks)
    whole = {"payload": payload, "complete": True, "gaps": []}
    assert assemble(chunks, made["manifest"]).data == whole


@given(FLAT, SETTINGS)
def test_chunks_keep_their_size_place_and_overlap(payload, settings):
    size, _, overlap = settings
    made = cut(payload, *settings)
    for chunk in made["chunks"]:
        assert chunk.overlap < len(chunk.data) <= size
        assert chunk.data == payload[chunk.start : chunk.start + len(chunk.data)]
        if chunk.parent is not None:
            start, end = made["parents"][chunk.parent]
            assert start <= chunk.start <= end - len(chunk.data) <= start + 4 * size
    for before, after in pairwise(made["chunks"]):
        assert after.overlap == (overlap if before.parent == after.parent else 0)
        assert after.start + after.overlap == before.start + len(before.data)


@given(FLAT, SETTINGS, st.sampled_from(["drop", "data", "start", "overlap"]), st.integers(0))
def test_any_lost_or_damaged_chunk_is_named(payload, settings, damage, at):
    made = cut(payload, *settings)
    chunks = made["chunks"]
    hit = chunks.pop(at % len(chunks))
    if damage != "drop":
        changed = hit.data * 2 if damage == "data" else getattr(hit, damage) + 1
        chunks.append(replace(hit, **{damage: changed}))
    output, state = assemble(chunks, made["manifest"]), "missing" if damage == "drop" else "corrupt"
    assert (output.status, output.data["code"]) == (StageStatus.FAIL, f"chunk_{state}")
    assert output.data["detail"][state] == [hit.index]


@given(FLAT, SETTINGS, st.randoms(use_true_random=True))
def test_a_partial_payload_is_just_what_the_surviving_chunks_cover(payload, settings, random):
    made = cut(payload, *settings)
    left = random.sample(made["chunks"], random.randint(1, len(made["chunks"])))
    covered = {at for chunk in left for at in range(chunk.start, chunk.start + len(chunk.data))}
    data = assemble(left, made["manifest"], allow_partial=True).data
    assert list(data["payload"]) == [payload[at] for at in sorted(covered)]
    assert {at for gap in data["gaps"] for at in range(*gap)} == set(range(len(payload))) - covered
    assert data["complete"] == (len(left) == len(made["chunks"]))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("size", "lengths"), [(0, []), (10, [10]), (11, [10, 1])])
@pytest.mark.parametrize("unit", ["x", b"x"])
def test_empty_exact_and_one_over(strategy, size, lengths, unit):
    made = cut(unit * size, 10, strategy)
    assert [len(chunk.data) for chunk in made["chunks"]] == lengths
    assert assemble(made["chunks"], made["manifest"]).data["payload"] == unit * size


def test_each_strategy_cuts_where_it_says():
    text = "One.\n\nTwo is. Three is here. Four"
    assert texts(text, 16, "fixed") == ["One.\n\nTwo is. Th", "ree is here. Fou", "r"]
    assert texts(text, 16, "semantic") == ["One.\n\nTwo is. ", "Three is here. ", "Four"]
    assert texts(text, 16, "recursive") == ["One.\n\n", "Two is. ", "Three is here. ", "Four"]
    tree = cut(text, 16, "hierarchical", parent_size=30)
    assert tree["parents"] == [(0, 6), (6, 33)]
    assert [chunk.parent for chunk in tree["chunks"]] == [0, 1, 1, 1]
    assert texts([{"a": 1, "b": 2}, {"c": 3}], 20, "semantic") == ['[{"a":1,"b":2},', '{"c":3}]']


def test_chunks_survive_being_sent_as_json():
    made = cut({"text": "é" * 50}, 20, "recursive", 3)
    sent = json.dumps([list(map(asdict, made["chunks"])), asdict(made["manifest"])])
    assert assemble(*json.loads(sent)).data["payload"] == {"text": "é" * 50}


def test_another_payloads_chunk_is_not_taken_even_for_a_partial_payload(ctx, sink):
    mine, other = cut("aabbcc", 2), cut("xxyyzz", 2)
    chunks = [mine["chunks"][0], other["chunks"][1], None, {"index": []}, mine["chunks"][2]]
    output = assemble(chunks, mine["manifest"], ctx, allow_partial=True)
    assert output.data == {"payload": "aacc", "complete": False, "gaps": [(2, 4)]}
    assert sink.values("fallback.used", "tier") == ["partial"]
    assert assemble([], mine["manifest"], allow_partial=True).data["code"] == "chunk_missing"


def test_a_sound_copy_makes_up_for_a_damaged_one():
    made = cut("aabb", 2)
    chunks = [replace(made["chunks"][0], data="zz"), *made["chunks"]]
    assert assemble(chunks, made["manifest"]).data["payload"] == "aabb"
    unchecked = assemble(chunks, made["manifest"], validate_checksums=False)
    assert unchecked.data["code"] == "chunk_corrupt"


def test_without_checksums_changed_chunks_pass_but_missing_ones_do_not():
    made = cut("aabb", 2)
    chunks = [replace(chunk, data=chunk.data.upper()) for chunk in made["chunks"]]
    assert assemble(chunks, made["manifest"], validate_checksums=False).data["payload"] == "AABB"
    assert "1 missing (1)" in assemble(chunks[:1], made["manifest"], validate_checksums=False).error


def test_a_damaged_manifest_is_noticed():
    made = cut("aabbcc", 2)
    chunks, manifest = made["chunks"], made["manifest"]
    assert assemble(chunks, replace(manifest, count=2)).data["code"] == "checksum_mismatch"
    for bad in (None, {}, replace(manifest, count=-1), replace(manifest, format="xml")):
        assert assemble(chunks, bad).data["code"] == "bad_input"


@pytest.mark.parametrize("payload", [None, 7, [float("nan")], {"when": object()}])
def test_what_cannot_be_cut_fails(payload):
    assert cut(payload)["code"] == "bad_input"


def test_the_number_of_chunks_is_bounded():
    assert len(texts("x" * 30, 10, max_chunks=3)) == 3
    assert cut("x" * 31, 10, max_chunks=3)["code"] == "too_many_chunks"


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_size": 0},
        {"chunk_size": 1.5},
        {"strategy": "clever"},
        {"overlap": 1000},
        {"overlap": -1},
        {"source": "payload"},
        {"parent_size": 5000},
        {"parent_size": 10, "strategy": "hierarchical"},
    ],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ChunkingStage(**options)


@pytest.mark.parametrize("overlap", [0, 100])
@pytest.mark.parametrize("unit", ["word", b"word"])
def test_a_round_trip_allocates_under_three_times_a_megabyte(unit, overlap):
    payload = unit * 250_000
    tracemalloc.start()
    try:
        made = cut(payload, 1000, "fixed", overlap)
        output = assemble(made["chunks"], made["manifest"])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert output.data["payload"] == payload
    assert peak_bytes < 3 * len(payload)


def test_runs_that_share_the_stages_take_turns_and_keep_their_own_payloads():
    pipeline = Pipeline().with_stage("chunk", ChunkingStage(2))
    pipeline = pipeline.with_stage("assemble", ChunkAssemblerStage(), dependencies=("chunk",))
    payloads = [f"{number} " * 600 for number in range(5)]

    async def all_at_once():
        return await asyncio.gather(*(pipeline.run(input_text=text) for text in payloads))

    assert [done["assemble"].data["payload"] for done in asyncio.run(all_at_once())] == payloads
