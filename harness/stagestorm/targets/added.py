"""Completes the results of a kind of target that a user's package adds."""

import inspect

from stagestorm.plan.target import StreamKeys
from stagestorm.targets.base import Answer, Blocked, CallResult, Failure, OpenTarget, TargetCall
from stagestorm.targets.returned import ReturnReader


class AddedTarget(OpenTarget):
    """Reads each answer as it would a function's. A stream that nobody read would always pass."""

    def __init__(self, target: OpenTarget, keys: StreamKeys) -> None:
        self.stages = target.stages
        self._target = target
        self._reader = ReturnReader(keys)

    async def call(self, call: TargetCall) -> CallResult:
        result: object = await self._target.call(call)
        if isinstance(result, Failure | Blocked):
            return result
        if not isinstance(result, Answer):
            return Failure(
                "not_an_answer",
                f"{type(self._target).__name__}.call returned a {type(result).__name__}. It must "
                "return an Answer, a Failure or a Blocked.",
            )
        output = result.output
        return await self._reader.result(
            await output if inspect.isawaitable(output) else output, call
        )
