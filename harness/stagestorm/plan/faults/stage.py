"""Faults inside the target's own process."""

import builtins
import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, model_validator

from stagestorm.errors import nearest
from stagestorm.plan.faults.base import BaseFault, Family, Share
from stagestorm.plan.fields import PositiveSeconds, Reference, Text

FAIL, RETRY = "fail()", "retry()"
BUILT_IN_ERRORS = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, Exception)
}


def _error(name: str) -> str:
    if name in (FAIL, RETRY, *BUILT_IN_ERRORS) or re.fullmatch(r".+:[^\W\d][\w.]*", name):
        return name
    near = nearest(name, (FAIL, RETRY, *BUILT_IN_ERRORS))
    raise ValueError(
        f"{name!r} is not a built-in exception, module:name, {FAIL} or {RETRY}."
        + (f" Did you mean '{near}'?" if near else "")
    )


class _Stage(BaseFault):
    family: ClassVar[Family] = "stage"

    stage: Text | None = None
    """A stage, or a part of one: `retrieve.primary`."""
    call: Reference | None = None
    """A function or method, in place of `stage`."""
    share: Share = 1.0

    @model_validator(mode="after")
    def _has_one_aim(self) -> Self:
        if (self.stage is None) == (self.call is None):
            raise ValueError("needs exactly one of stage, call.")
        return self

    @property
    def aim(self) -> str:
        return self.stage or self.call or ""


class StageError(_Stage):
    """Raises `error` in place of the call, or has a stage return `fail()` or `retry()`."""

    type: Literal["stage_error"]
    error: Annotated[str, AfterValidator(_error)] = "ConnectionError"
    message: Text | None = None

    @model_validator(mode="after")
    def _only_stages_have_outputs(self) -> Self:
        if self.call and self.error in (FAIL, RETRY):
            raise ValueError(
                f"only a stage can return {self.error}. For a call, name an exception."
            )
        return self


class StageDelay(_Stage):
    """Waits for `delay`, and then makes the call."""

    type: Literal["stage_delay"]
    delay_s: PositiveSeconds


class StageHang(_Stage):
    """Holds the call until the fault ends or the call is cancelled."""

    type: Literal["stage_hang"]


class StageEmpty(_Stage):
    """Makes the call, and returns what it gave with the values emptied."""

    type: Literal["stage_empty"]


StageFault = StageError | StageDelay | StageHang | StageEmpty
