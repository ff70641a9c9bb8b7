"""Checks what a stage made before anything else uses it."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from stageflow import StageCancellationRequested, StageContext, StageKind, StageOutput

from stagestorm.stages._failure import failure
from stagestorm.stages._guards._outputs import block, settled, unreadable
from stagestorm.stages._wrapper import describe, require

OutputCheck = Callable[[dict[str, Any]], bool | str | Awaitable[bool | str]]


class ValidatingGuard:
    """Follows a transform, and passes its data on only if a check holds.

        def has_summary(data):
            return bool(data.get("summary")) or "The summary is empty."

        pipeline = (
            Pipeline()
            .with_stage("summarise", summarise, "transform")
            .with_stage("valid", ValidatingGuard("summarise", has_summary), "guard",
                        dependencies=("summarise",))
        )

    Later stages should depend on the guard and read the data from it. It fails if the stage did
    not end as `ok`, which Stageflow lets pass for `retry()` and `skip()`.

    Args:
        stage: The stage whose data is checked. It must be a dependency of the guard.
        check: Gets that data, and may be async. Only `True` passes. `False`, a complaint as
            text, or a `ValueError` or `AssertionError` means that the data is invalid. So
            `lambda data: bool(Model.model_validate(data))` works with Pydantic.
        on_invalid: `fail` reports an error. `block` cancels the run, as for a refused input.
    """

    name = "validating_guard"
    kind = StageKind.GUARD

    def __init__(
        self, stage: str, check: OutputCheck, *, on_invalid: Literal["fail", "block"] = "fail"
    ) -> None:
        require(isinstance(stage, str) and stage != "", "stage", stage, "a stage's name")
        require(callable(check), "check", check, "a function of the stage's data")
        require(on_invalid in ("fail", "block"), "on_invalid", on_invalid, "fail or block")
        self._stage = stage
        self._check = check
        self._refuse = failure if on_invalid == "fail" else block

    async def execute(self, ctx: StageContext) -> StageOutput:
        if problem := unreadable(ctx, self._stage):
            return problem
        data = ctx.inputs.prior_outputs[self._stage].data
        said: object
        try:
            said = await settled(self._check(dict(data)))
        except StageCancellationRequested:
            raise
        except (ValueError, AssertionError) as error:
            said = describe(error)
        except Exception as error:
            return self._no_verdict(f"raised {describe(error)}")
        if said is True:
            return StageOutput.ok(dict(data))
        if said is not False and not isinstance(said, str):
            return self._no_verdict(f"returned a {type(said).__name__}")
        complaint = said or "The check did not hold."
        return self._refuse(
            f"The output of {self._stage!r} is invalid: {complaint}",
            code="invalid_output",
            hint=f"Run {self._stage!r} again, or mend it.",
            stage=self._stage,
            complaint=complaint,
        )

    def _no_verdict(self, what: str) -> StageOutput:
        return failure(
            f"The check of {self._stage!r} {what}.",
            code="check_broken",
            hint="Have the check return True, False or a complaint as text.",
            stage=self._stage,
        )
