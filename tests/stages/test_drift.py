import asyncio
from random import Random

import pytest
from stageflow import StageStatus

from stagestorm.stages import DriftDetectorStage


class World:
    def __init__(self, clock):
        self.clock, self.audits, self.delay_s = clock, 0, 0
        self.texts = {str(number): str(number) for number in range(10)}
        self.model = lambda text: [1.0, float(text), 0.0]
        self.rows = {id: (text, self.model(text)) for id, text in self.texts.items()}

    def detector(self, **options):
        parts = {name: getattr(self, name) for name in ("ids", "documents", "index", "embed")}
        return DriftDetectorStage(**parts, clock=self.clock, random=Random(1), **options)

    async def ids(self):
        self.audits += 1
        await asyncio.sleep(self.delay_s)
        return sorted({*self.texts, *self.rows})

    async def documents(self, ids):
        return {id: self.texts[id] for id in ids if id in self.texts}

    async def index(self, ids):
        return {id: self.rows[id] for id in ids if id in self.rows}

    async def embed(self, texts):
        return [self.model(text) for text in texts]


@pytest.fixture
def world(clock):
    return World(clock)


def run(stage, ctx):
    return asyncio.run(stage.execute(ctx))


def test_rounding_and_scaling_are_no_drift(world, ctx):
    world.model = lambda text: [3.001, 3 * float(text), 0.001]
    clean = {"in_sync": True, "drift": [], "checked": 10, "suspects": []}
    assert run(world.detector(), ctx).data == clean


@pytest.mark.parametrize("vector", [[0.0, 0.0, 1.0], [1.0, 1.0], [0.0] * 3, [float("nan")] * 3, []])
def test_another_embedder_fails_the_stage(world, ctx, vector):
    world.model = lambda text: vector
    output = run(world.detector(), ctx)
    assert (output.status, output.data["code"]) == (StageStatus.FAIL, "embedder_changed")
    assert "10 of 10" in output.error


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda w: w.rows.update({"3": ("3", [0.0, 0.0, 1.0])}), "partly_reembedded"),
        (lambda w: w.texts.update({"3": "33"}), "index_desynced"),
        (lambda w: w.rows.pop("3"), "index_desynced"),
        (lambda w: w.texts.pop("3"), "index_desynced"),
    ],
)
def test_each_drift_is_flagged_by_name(world, ctx, change, code):
    change(world)
    flagged = {"in_sync": False, "drift": [code], "checked": 10, "suspects": ["3"]}
    assert run(world.detector(on_drift="flag"), ctx).data == flagged


def test_drift_stays_flagged_through_lucky_samples_and_outages_until_it_is_repaired(world, ctx):
    stage = world.detector(on_drift="flag", sample_size=1, max_age_s=0)
    row, model = world.rows.pop("3"), world.model
    assert any(not run(stage, ctx).data["in_sync"] for _ in range(100))
    world.model = None
    assert any(run(stage, ctx).data["drift"] == ["drift_unknown"] for _ in range(10))
    world.model = model
    assert all(run(stage, ctx).data["suspects"] == ["3"] for _ in range(10))
    world.rows["3"] = row
    assert run(stage, ctx).data["in_sync"]


def test_runs_share_an_audit_until_it_is_old_even_if_its_starter_is_cancelled(world, ctx, clock):
    stage = world.detector(max_age_s=5)

    async def crowd():
        first, *rest = (asyncio.create_task(stage.execute(ctx)) for _ in range(20))
        await asyncio.sleep(0)
        first.cancel()
        return all(output.data["in_sync"] for output in await asyncio.gather(*rest))

    for clock.now, audits in [(0, 1), (4.9, 1), (5, 2)]:
        assert asyncio.run(crowd())
        assert world.audits == audits


def test_an_audit_that_failed_is_tried_again_long_before_it_is_old(world, ctx, clock):
    stage, model = world.detector(max_age_s=60), world.model
    world.model = lambda text: 1 / 0
    assert run(stage, ctx).data["code"] == "drift_unknown"
    world.model, clock.now = model, 0.5
    assert (run(stage, ctx).data["code"], world.audits) == ("drift_unknown", 1)
    clock.now = 1
    assert run(stage, ctx).data["in_sync"]


def test_what_could_not_be_audited_is_not_in_sync(world, ctx):
    world.delay_s = 60
    assert run(world.detector(timeout_s=0.001), ctx).data["code"] == "drift_unknown"
    world.delay_s, world.texts, world.rows = 0, {}, {}
    assert "nothing to check" in run(world.detector(), ctx).error
    world.ids = lambda: asyncio.sleep(0, ["known to neither"])
    assert "nothing to check" in run(world.detector(), ctx).error


@pytest.mark.parametrize(
    "options", [{"on_drift": "log"}, {"sample_size": 0}, {"min_similarity": 1}]
)
def test_bad_arguments_are_refused(world, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        world.detector(**options)
