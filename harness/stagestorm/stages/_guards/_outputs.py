"""What the guards have in common: how they block, and how they read other stages."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, cast

from stageflow import StageContext, StageOutput, StageStatus

from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import require

T = TypeVar("T")


def block(reason: str, *, code: str, hint: str, **detail: object) -> StageOutput:
    """A `cancel()` with the same data as a `failure`."""
    return StageOutput.cancel(reason, failure(reason, code=code, hint=hint, **detail).data)


def unreadable(ctx: StageContext, stage: str, key: str | None = None) -> StageOutput | None:
    """The failure for a guard that cannot see what it should check, which must never pass."""
    output = ctx.inputs.prior_outputs.get(stage)
    hint = f"Put this guard after {stage!r}, and have that stage return ok() with its data."
    if output is None:
        problem = f"There is no output of {stage!r} to check."
    elif output.status is not StageStatus.OK:
        problem = f"{stage!r} ended as {output.status.value}, so there is nothing to check."
    elif key is not None and key not in output.data:
        problem = f"{stage!r} has no {key!r} to check, only {sorted(output.data)}."
    else:
        return None
    return failure(problem, code="nothing_to_check", hint=hint, stage=stage)


async def settled(result: T | Awaitable[T]) -> T:
    """What a callback returned, whether or not it is async."""
    return cast(T, await result if inspect.isawaitable(result) else result)


def too_long(length: int, limit: int) -> StageOutput:
    """Checking only the start would let anything through that comes after enough padding."""
    return block(
        f"The text has {length:,} characters, and only {limit:,} can be checked.",
        code="too_long",
        hint="Send less, or raise the guard's `max_chars`.",
        found=length,
        limit=limit,
    )


def leaves(value: object) -> Iterator[object]:
    """The keys and plain values inside any nest of mappings, collections and objects."""
    stack, seen = [value], {}
    while stack:
        item = stack.pop()
        if isinstance(item, str | bytes | int | float | None):
            yield item.decode(errors="replace") if isinstance(item, bytes) else item
        elif id(item) not in seen:
            seen[id(item)] = item  # Kept alive, so that no other value gets its id.
            stack += reversed(_inside(item))


def _inside(item: Any) -> list[object]:
    if isinstance(item, Mapping):
        return [part for pair in item.items() for part in pair]
    if isinstance(item, Collection):
        return list(item)
    if is_dataclass(item):
        return [getattr(item, field.name, None) for field in fields(item)]
    return list(getattr(item, "__dict__", {}).values()) or [str(item)]


class GuardSource:
    """Where a guard reads: `STAGE.KEY`, or the run's input if that is None."""

    def __init__(self, argument: str, path: str | None) -> None:
        self._stage, _, self.key = str(path).rpartition(".")
        is_path = isinstance(path, str) and bool(self._stage and self.key)
        require(path is None or is_path, argument, path, "STAGE.KEY")
        self.is_input = path is None
        if self.is_input:
            self.key = "text"

    def value(self, ctx: StageContext) -> Any:
        """Or a `StageOutput`, which is the failure to return."""
        if self.is_input:
            return "" if ctx.snapshot.input_text is None else ctx.snapshot.input_text
        if problem := unreadable(ctx, self._stage, self.key):
            return problem
        value = ctx.inputs.prior_outputs[self._stage].data[self.key]
        if isinstance(value, Iterator | AsyncIterable | Awaitable):
            reason = "A stream cannot be checked without using it up."
            return failure(reason, code="nothing_to_check", hint="Return a list or a text.")
        return value

    def text(self, ctx: StageContext, max_chars: int) -> str | StageOutput:
        if isinstance(value := self.value(ctx), StageOutput):
            return value
        if isinstance(value, str):
            return too_long(len(value), max_chars) if len(value) > max_chars else value
        return failure(
            f"Expected text to check, got a {type(value).__name__}.",
            code="nothing_to_check",
            hint="Have the guard read a text.",
        )
