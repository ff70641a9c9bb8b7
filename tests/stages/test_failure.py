import asyncio
import copy
import json
import pickle

import pytest
from stageflow import BaseInterceptor, Pipeline, StageOutput, UnifiedStageExecutionError
from stageflow.advanced import ErrorAction

from stagestorm.stages import FallbackChainStage, RetryStage, failure, failure_data


def error_of(stage, **options):
    with pytest.raises(UnifiedStageExecutionError) as failed:
        asyncio.run(Pipeline().with_stage("fetch", stage, "enrich").run(input_text="", **options))
    return failed.value


def test_the_caller_of_a_run_gets_the_hint_and_the_detail(script):
    error = error_of(script(failure("No chunk.", code="missing", hint="Fetch it.", index=3)))
    assert str(error.original) == "No chunk."
    assert failure_data(error) == {
        "code": "missing",
        "recovery_hint": "Fetch it.",
        "detail": {"index": 3},
    }


@pytest.mark.parametrize("step", [OSError("down"), OSError(), StageOutput.fail("plain")])
def test_other_failures_have_no_data(script, step):
    assert failure_data(error_of(script(step))) is None


def test_its_message_is_still_text():
    output = failure("No chunk.", code="missing", hint="Fetch it.")
    assert pickle.loads(pickle.dumps(output)) == copy.deepcopy(output) == output
    assert json.dumps(output.error) == '"No chunk."'


def test_a_chain_that_fails_keeps_its_history(script):
    data = failure_data(error_of(FallbackChainStage({"db": script(OSError("down"))})))
    assert data["code"] == "all_tiers_failed"
    assert data["detail"] == {
        "route_history": [{"tier": "db", "status": "fail", "error": "OSError: down"}]
    }


def test_a_retry_that_gives_up_says_why(script):
    data = failure_data(error_of(RetryStage(script(OSError("down")), attempts=1)))
    assert data["code"] == "retry_exhausted"
    assert (data["detail"]["last_error"], data["detail"]["retry_after"]) == ("OSError: down", None)


class AlwaysRetry(BaseInterceptor):
    async def before(self, stage_name, ctx):
        pass

    async def after(self, stage_name, result, ctx):
        pass

    async def on_error(self, stage_name, error, ctx):
        return ErrorAction.RETRY


def test_stageflows_hooks_still_cannot_make_a_retry_interceptor(script):
    """The reasons that docs/stages.md gives for having none."""
    error_of(raising := script(OSError()), interceptors=[AlwaysRetry()])
    error_of(timing_out := script(TimeoutError()), interceptors=[AlwaysRetry()])
    pipeline = Pipeline().with_stage("fetch", asking := script(StageOutput.retry("busy")), "enrich")
    asyncio.run(pipeline.run(input_text="", interceptors=[AlwaysRetry()]))
    assert (raising.calls, timing_out.calls, asking.calls) == (2, 1, 1)
