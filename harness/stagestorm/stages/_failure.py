"""Failures that say what to do about them."""

from typing import Any

from stageflow import StageOutput

OVERLOADED = "overloaded"
"""The code of a call that was shed, which says nothing of its dependency's health."""


class _FailureText(str):
    """Stageflow raises a failure with its message alone, so the message carries the data."""

    data: dict[str, Any]


def failure(error: str, *, code: str, hint: str, **detail: object) -> StageOutput:
    """A `fail()` for programs as well as people, which Stageflow's own has no keywords for.

        return failure("Chunk 3 is missing.", code="chunk_missing", hint="Fetch it again.", index=3)

    Its data is `{"code": …, "recovery_hint": …, "detail": {…}}`.
    """
    message = _FailureText(error)
    message.data = {"code": code, "recovery_hint": hint, "detail": detail}
    return StageOutput.fail(message, message.data)


def failure_data(error: BaseException) -> dict[str, Any] | None:
    """The data of the `failure` that ended a run, or None if something else ended it.

        try:
            await pipeline.run(input_text=question)
        except UnifiedStageExecutionError as error:
            if (data := failure_data(error)) and data["code"] == "overloaded":
                return Response(status=503)
            raise

    Stageflow's exception has no place for it.
    """
    while isinstance(original := getattr(error, "original", None), BaseException):
        error = original
    return next((each.data for each in error.args if isinstance(each, _FailureText)), None)
