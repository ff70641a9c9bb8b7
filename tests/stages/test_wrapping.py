"""What holds for every stage that wraps another, in a real pipeline."""

import asyncio
import subprocess
import sys

import pytest
from stageflow import Pipeline, StageKind, UnifiedStageExecutionError

from stagestorm.stages import CacheStage, FallbackChainStage, LoadSheddingStage, RetryStage


class Echo:
    kind = StageKind.ENRICH

    async def execute(self, ctx):
        return {"text": ctx.snapshot.input_text}


@pytest.fixture(params=["retry", "chain", "both", "shed", "cache"])
def wrap(request):
    return {
        "retry": lambda stage: RetryStage(stage, backoff_s=0),
        "chain": lambda stage: FallbackChainStage({"only": stage}),
        "both": lambda stage: FallbackChainStage({"only": RetryStage(stage, backoff_s=0)}),
        "shed": lambda stage: LoadSheddingStage(stage, concurrency=1),
        "cache": lambda stage: CacheStage(stage, key=id, ttl_s=1),
    }[request.param]


def run(stage):
    pipeline = Pipeline().with_stage("fetch", stage, "enrich")
    return asyncio.run(pipeline.run(input_text="hello"))["fetch"]


@pytest.mark.parametrize("stage", [Echo, Echo(), Echo().execute])
def test_it_wraps_a_class_an_instance_or_a_function(wrap, stage):
    assert run(wrap(stage)).data["text"] == "hello"


def test_the_kind_is_the_inner_stages_and_is_never_guessed(wrap):
    assert Pipeline().with_stage("fetch", wrap(Echo)).stages["fetch"].kind is StageKind.ENRICH
    with pytest.raises(ValueError, match="kind is required"):
        Pipeline().with_stage("fetch", wrap(Echo().execute))


def test_a_failure_fails_the_run(wrap, script):
    with pytest.raises(UnifiedStageExecutionError, match="not <class 'str'>"):
        run(wrap(script("not an output")))


def test_a_part_can_be_replaced(wrap, script):
    stage = wrap(Echo)
    (name,) = stage.parts
    stage.parts[name] = script({"text": "replaced"})
    assert run(stage).data["text"] == "replaced"


@pytest.mark.parametrize("stage", ["echo", None, dict])
def test_what_is_no_stage_is_refused_at_once(wrap, stage):
    with pytest.raises(TypeError, match="Expected a stage"):
        wrap(stage)


def test_importing_it_needs_only_stageflow():
    code = (
        "import stageflow, sys; before = set(sys.modules); import stagestorm.stages;"
        "print(*set(sys.modules) - before)"
    )
    added = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    outside = {name for name in added if name.split(".")[0] not in sys.stdlib_module_names}
    allowed = ("stagestorm.stages", "stageflow.")
    assert {name for name in outside if not name.startswith(allowed)} == {"stagestorm"}
