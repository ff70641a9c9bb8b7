"""Faults on calls to a stage, a part of one or a function, inside the target's own process."""

import builtins
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from stagestorm.errors import Problem, nearest
from stagestorm.faults.injector import Actors
from stagestorm.faults.stage.calls import find_callee
from stagestorm.faults.stage.emptying import emptied
from stagestorm.plan.fault import Fault, Hints, Share, Suggestion
from stagestorm.plan.fields import PositiveSeconds, Reference, Text
from stagestorm.record.fault_problems import NoStageCall
from stagestorm.record.problems import Reason
from stagestorm.targets.references import BadCode, describe, resolve

if TYPE_CHECKING:
    from stageflow import StageOutput

    from stagestorm.plan.model import Plan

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


class StageFault(Fault):
    """Override `hold_s`, `failure` or `changer`. They run in the actor, for each call it meets."""

    family = "stage"
    share_counts_calls = True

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

    def hold_s(self) -> float:
        """How long to hold the call before it is made. Infinity holds it until the fault ends."""
        return 0.0

    def failure(self, code: Mapping[str, Any]) -> "Exception | StageOutput | None":
        """What to raise or return in place of the call. `code` is `references`, imported."""
        return None

    def changer(self) -> Callable[[Any], Any] | None:
        """A function from the call's result, or a stage's data, to what the caller gets."""
        return None

    def check_code(self, code: Mapping[str, Any]) -> Iterator[Problem]:
        """Runs in the actor, before any load. Each problem's key is relative to the fault."""
        return iter(())

    @property
    def aim(self) -> str:
        return self.stage or self.call or ""

    @property
    def named_error(self) -> str:
        """The exception that the plan tells it to raise, which `explore` then raises there too."""
        return ""

    @property
    def references(self) -> dict[str, str]:
        return {"call": call} if (call := self.if_valid("call")) else {}

    def load(self, key: str, search_paths: Sequence[str]) -> Any:
        return (find_callee if key == "call" else resolve)(self.references[key], search_paths)

    def problems(self, plan: "Plan") -> Iterator[Problem]:
        kind = plan.target.kind
        if not kind.runs_in_actors:
            message = (
                "a stage fault needs a pipeline or a function as the target. "
                "For a server, aim a TCP or HTTP fault at a dependency."
            )
            yield Problem(message, ("type",))
        elif not kind.has_stages and self.stage is not None:
            message = "only a pipeline target has stages. Aim at a function with call: module:name."
            yield Problem(message, ("stage",))


class StageError(StageFault):
    """Raises `error` in place of the call, or has a stage return `fail()` or `retry()`."""

    explore = Hints(
        [
            Suggestion("stage", main=True, rank=20),
            Suggestion("stage", {"share": 0.5}, rank=20, only="inner"),
            Suggestion("stage", {"error": "TimeoutError"}, rank=30, only="inner"),
        ]
    )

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

    def failure(self, code: Mapping[str, Any]) -> "Exception | StageOutput":
        message = self.message or f"injected by the fault {self.name}"
        if self.error not in (FAIL, RETRY):
            return _exception(BUILT_IN_ERRORS.get(self.error, code.get("error")), message)
        # Imported late, since loading a plan imports this module and must stay quick.
        from stageflow import StageOutput

        return StageOutput.fail(message) if self.error == FAIL else StageOutput.retry(message)

    def check_code(self, code: Mapping[str, Any]) -> Iterator[Problem]:
        try:
            self.failure(code)
        except BadCode as error:
            yield Problem(str(error), ("error",))

    @property
    def named_error(self) -> str:
        return self.error if "error" in self.model_fields_set else ""

    @property
    def references(self) -> dict[str, str]:
        error = self.if_valid("error") or ""
        return super().references | ({"error": error} if ":" in error else {})


class StageDelay(StageFault):
    """Waits for `delay`, and then makes the call."""

    explore = Hints([Suggestion("stage", rank=10, needs_delay=True)])

    type: Literal["stage_delay"]
    delay_s: PositiveSeconds

    def hold_s(self) -> float:
        return self.delay_s


class StageHang(StageFault):
    """Holds the call until the fault ends or the call is cancelled."""

    explore = Hints([Suggestion("stage", main=True, rank=30)], hangs=True)

    type: Literal["stage_hang"]

    def hold_s(self) -> float:
        return math.inf


class StageEmpty(StageFault):
    """Makes the call, and returns what it gave with the values emptied."""

    explore = Hints([Suggestion("stage", main=True, rank=10, only="lookup")], empties=True)

    type: Literal["stage_empty"]

    def changer(self) -> Callable[[Any], Any]:
        return emptied


def _exception(source: Any, message: str) -> Exception:
    is_class = isinstance(source, type) and issubclass(source, Exception)
    if not (is_class or inspect.isfunction(source)) or inspect.iscoroutinefunction(source):
        raise BadCode(
            "it is not an exception class, or a plain function that returns an exception."
        )
    try:
        try:
            made = source(message) if is_class else source()
        except TypeError:
            made = source()
    except Exception as error:
        raise BadCode(
            f"it cannot be made: {describe(error)}. "
            "Name a function with no arguments that returns the exception."
        ) from error
    if not isinstance(made, Exception):
        raise BadCode(f"it returns a {type(made).__name__}, not an exception.")
    return made


class StageInjector:
    """Switches stage faults in a node's actors, where `effects` has installed them."""

    def __init__(self, actors: Actors | None) -> None:
        self._actors = actors

    async def inject(self, fault: StageFault) -> None:
        await self._switch(fault, on=True)

    async def lift(self, fault: StageFault) -> None:
        await self._switch(fault, on=False)

    async def check_effect(self, fault: StageFault) -> list[Reason]:
        if fault.inert or (self._actors and self._actors.hits.get(fault.name)):
            return []
        return [NoStageCall(fault.name, fault.aim, fault.share)]

    async def _switch(self, fault: StageFault, on: bool) -> None:
        if self._actors and not fault.inert:
            await self._actors.switch(fault.name, on, self._actors.slots)
