"""Faults on the processes that a run started."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator

from stagestorm.plan.faults.base import BaseFault, Family, Share
from stagestorm.plan.fields import Name
from stagestorm.units import parse_bytes

_MAX_CPU = 0.95


def _at_least_a_megabyte(size_bytes: float) -> float:
    if size_bytes < 1e6:
        raise ValueError("must be at least 1MB.")
    return size_bytes


def _actor_or_all(value: object) -> object:
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if value != "all" and (type(value) is not int or value < 0):
        raise ValueError(f"{value!r} is not an actor. Write its number, counting from 0, or all.")
    return value


def _leaves_some_time(share: float) -> float:
    if not 0 < share <= _MAX_CPU:
        raise ValueError("must be more than 0% and at most 95%. To take it all, use pause_actor.")
    return share


MemoryBytes = Annotated[float, BeforeValidator(parse_bytes), AfterValidator(_at_least_a_megabyte)]


class ActorFault(BaseFault):
    family: ClassVar[Family] = "process"

    actor: Annotated[int | Literal["all"], BeforeValidator(_actor_or_all)] = 0

    @property
    def aim(self) -> str:
        return "every actor" if self.actor == "all" else f"actor-{self.actor}"

    def chosen(self, actors: int) -> list[int]:
        return list(range(actors)) if self.actor == "all" else [self.actor]


class KillActor(ActorFault):
    """Kills an actor. When this ends, a new one builds the target and takes its place."""

    default_duration: ClassVar[str | None] = "1s"

    type: Literal["kill_actor"]


class PauseActor(ActorFault):
    """Freezes an actor. It is still sent its share of the requests."""

    type: Literal["pause_actor"]


class MemoryPressure(ActorFault):
    """Holds `size` of resident memory in an actor."""

    type: Literal["memory_pressure"]
    size: MemoryBytes


class CpuPressure(ActorFault):
    """Burns `share` of the time of an actor's event loop."""

    type: Literal["cpu_pressure"]
    share: Annotated[Share, AfterValidator(_leaves_some_time)] = 0.5


class KillService(BaseFault):
    """Kills one of the plan's services. When this ends, it is started again."""

    family: ClassVar[Family] = "process"
    default_duration: ClassVar[str | None] = "1s"

    type: Literal["kill_service"]
    service: Name

    @property
    def aim(self) -> str:
        return f"service-{self.service}"


ProcessFault = KillActor | PauseActor | MemoryPressure | CpuPressure | KillService
