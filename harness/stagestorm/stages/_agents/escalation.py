"""Hands a doubtful or failed answer to something that can do better."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

from stageflow import StageCancellationRequested, StageContext, StageOutput, StageStatus

from stagestorm.stages._wrapper import Runner, Wrapper, describe, require
from stagestorm.stages.events import FALLBACK_USED


class EscalationStage(Wrapper):
    """Gives the answer of `stage` if it is confident enough, and otherwise that of `escalate`.

        answer = EscalationStage(small_model, ask_a_person, threshold=0.9)
        pipeline = Pipeline().with_stage("answer", answer, "agent")

    It also escalates if `stage` raises, returns `fail()` or `retry()`, or has no confidence from
    0 to 1. `skip()` and `cancel()` pass unchanged. The output gains `confidence`, which is that of
    `stage`, and `escalation`, which is None or says why. The doubted answer is left out of it.

    Args:
        stage: A stage class, a stage instance or an async function of the context.
        escalate: The same. It can read `draft`, the data of `stage`, and `escalation` with
            `ctx.inputs.get_from(ctx.stage_name, key)`.
        confidence: The key of the confidence in the data of `stage`, or a function that computes
            it from that data. None escalates only failures.
        threshold: The least confidence that is accepted.
    """

    def __init__(
        self,
        stage: Runner,
        escalate: Runner,
        *,
        confidence: str | Callable[[dict[str, Any]], float] | None = "confidence",
        threshold: float = 0.9,
    ) -> None:
        super().__init__({"first": stage, "escalate": escalate})
        is_usable = confidence is None or isinstance(confidence, str) or callable(confidence)
        require(is_usable, "confidence", confidence, "a key, a function or None")
        require(0 <= threshold <= 1, "threshold", threshold, "from 0 to 1")
        self._confidence = confidence
        self._threshold = threshold

    async def execute(self, ctx: StageContext) -> StageOutput:
        try:
            draft = await self._run("first", ctx)
        except StageCancellationRequested:
            raise
        except Exception as error:
            draft = StageOutput.fail(describe(error))
        if draft.status in (StageStatus.SKIP, StageStatus.CANCEL):
            return draft
        confidence, why = self._assess(draft)
        added = {"confidence": confidence, "escalation": why}
        if why is None:
            kept = draft.data if confidence is None else {**draft.data, "confidence": confidence}
            return replace(draft, data={**added, **kept, "escalation": None})
        ctx.raise_if_cancelled()
        output = await self._run("escalate", _told(ctx, {"draft": draft.data, **added}))
        if output.status is StageStatus.OK:
            details = {"tier": "escalate", "code": why["code"], "confidence": confidence}
            ctx.try_emit_event(FALLBACK_USED, {"stage": ctx.stage_name, **details})
        return replace(output, data={**output.data, **added})

    def _assess(self, draft: StageOutput) -> tuple[float | None, dict[str, Any] | None]:
        """The draft's confidence, and the reason to escalate if there is one."""
        if draft.status is not StageStatus.OK:
            return None, {"code": draft.data.get("code", "failed"), "error": draft.error}
        if (read := self._confidence) is None:
            return None, None
        try:
            found: object = draft.data[read] if isinstance(read, str) else read(draft.data)
        except Exception as error:
            return None, {"code": "no_confidence", "error": describe(error)}
        if isinstance(found, bool) or not isinstance(found, Real) or not 0 <= float(found) <= 1:
            return None, {"code": "no_confidence", "error": f"{found!r:.60} is not from 0 to 1."}
        if (confidence := float(found)) < self._threshold:
            below = f"A confidence of {confidence:g} is below {self._threshold:g}."
            return confidence, {"code": "low_confidence", "error": below}
        return confidence, None


def _told(ctx: StageContext, data: dict[str, Any]) -> StageContext:
    """The same context, with `data` among its inputs under the stage's own name."""
    inputs, name = ctx.inputs, ctx.stage_name
    outputs = {**inputs.prior_outputs, name: StageOutput.ok(data)}
    # With none declared, Stageflow allows any name, and one more would end that.
    declared = inputs.declared_deps and frozenset({*inputs.declared_deps, name})
    return replace(ctx, inputs=replace(inputs, prior_outputs=outputs, declared_deps=declared))
