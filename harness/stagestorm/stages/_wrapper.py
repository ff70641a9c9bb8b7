"""What the stages that wrap other stages have in common."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from stageflow import StageContext, StageKind, StageOutput, StageReturn


class _Executable(Protocol):
    async def execute(self, ctx: StageContext, /) -> StageReturn: ...


Runner = type[_Executable] | _Executable | Callable[[StageContext], Awaitable[StageReturn]]
"""Whatever `Pipeline.with_stage` takes: a stage class, a stage instance or an async function."""


class Wrapper:
    """A stage made of other stages."""

    name: str
    kind: StageKind
    """That of the first part. Unset if it has none, so that Stageflow asks for it."""
    parts: dict[str, Runner]
    """The inner stages by name. They are looked up on every call, so one can be replaced."""

    def __init__(self, parts: Mapping[str, Runner]) -> None:
        for part in parts.values():
            if not hasattr(part, "execute") and (isinstance(part, type) or not callable(part)):
                raise TypeError(
                    f"Expected a stage class, a stage instance or an async function, got {part!r}."
                )
        self.parts = dict(parts)
        first = next(iter(parts.values()))
        self.name = getattr(first, "name", type(self).__name__)
        if hasattr(first, "kind"):
            self.kind = first.kind

    async def _run(self, name: str, ctx: StageContext) -> StageOutput:
        return await run_part(self.parts[name], ctx)


async def run_part(part: Runner, ctx: StageContext) -> StageOutput:
    """Run a part as Stageflow would, with a new instance of a class for each call."""
    stage = part() if isinstance(part, type) else part
    result: object = await (stage.execute(ctx) if hasattr(stage, "execute") else stage(ctx))
    if isinstance(result, StageOutput):
        return result
    if result is None or isinstance(result, dict):
        return StageOutput.ok(result)
    raise TypeError(f"A stage returns a StageOutput, a dict or None, not {type(result)}.")


def describe(error: Exception) -> str:
    """An exception in one line. Its type is included because many have no message."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def is_plain_function(value: object) -> bool:
    """As a key, what an async function returns would be equal to no other."""
    return callable(value) and not inspect.iscoroutinefunction(value)


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    """Reject a bad argument when the pipeline is built, not in the middle of an outage."""
    if not holds:
        raise ValueError(f"`{name}` must be {wanted}, got {value!r}.")
