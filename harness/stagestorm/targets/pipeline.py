"""The `pipeline` kind of target: a Stageflow pipeline or built graph."""

from contextlib import AbstractAsyncContextManager

from stagestorm.plan.target import CodeKind
from stagestorm.targets.base import OpenTarget, TargetContext


class PipelineKind(CodeKind):
    plan_key = "pipeline"
    has_stages = True
    unusable_keys = {}
    inputs = "text"
    text_path = "STAGE.text"

    def open(self, context: TargetContext) -> AbstractAsyncContextManager[OpenTarget]:
        # Imported here, so that loading a plan does not import Stageflow.
        from stagestorm.targets.pipeline_runner import open_pipeline

        return open_pipeline(context)
