"""Whose code is running. Tasks and threads inherit it from the code that starts them."""

from contextvars import ContextVar

from stagestorm.plan.model import Plan

HARNESS = ""
"""Stagestorm's own work, the plan's checks included: never faulted, and never blamed."""

OWNER: ContextVar[str | None] = ContextVar("stagestorm_owner", default=None)
"""A stage's name, the target's, or `HARNESS`. None in a bare thread, which is the target's."""


def code_name(plan: Plan) -> str:
    """What the target's code is called where it is in no stage: `answer` for `app:answer`."""
    reference = plan.target.function or plan.target.pipeline
    return reference.rpartition(":")[2] if reference else HARNESS
