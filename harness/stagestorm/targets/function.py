"""The `function` kind of target: a Python callable."""

from contextlib import AbstractAsyncContextManager

from stagestorm.plan.target import CodeKind
from stagestorm.targets.base import OpenTarget, TargetContext


class FunctionKind(CodeKind):
    plan_key = "function"
    unusable_keys = {"interceptors": CodeKind.unusable_keys["interceptors"]}

    def open(self, context: TargetContext) -> AbstractAsyncContextManager[OpenTarget]:
        # Imported here, so that loading a plan does not import Stageflow.
        from stagestorm.targets.function_runner import open_function

        return open_function(context)
