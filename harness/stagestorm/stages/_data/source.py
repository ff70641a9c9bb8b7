"""Where a stage finds what it works on, and the checks on arguments that these stages share."""

from collections.abc import Callable
from typing import Any

from stageflow import StageContext, StageOutput

from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import require

Source = str | Callable[[StageContext], Any]
"""`"STAGE.KEY"` in the output of a stage that this one runs after, or a function of the context."""


def input_text(ctx: StageContext) -> str | None:
    return ctx.snapshot.input_text


def reader(source: Source, name: str = "source") -> Callable[[StageContext], Any]:
    if callable(source):
        return source
    stage, _, key = source.rpartition(".") if isinstance(source, str) else ("", "", "")
    require(bool(stage and key), name, source, '"STAGE.KEY" or a function of the context')
    return lambda ctx: ctx.inputs.require_from(stage, key)


def bad_input(wanted: str, found: object) -> StageOutput:
    """Names only the type of what was found, which may be large or private."""
    kind = type(found).__name__
    hint = "Check what the stage's `source` points at."
    return failure(f"Expected {wanted}, got {kind}.", code="bad_input", hint=hint, type=kind)


def require_count(name: str, value: object, least: int = 1) -> None:
    require(type(value) is int and value >= least, name, value, f"a whole number from {least}")
