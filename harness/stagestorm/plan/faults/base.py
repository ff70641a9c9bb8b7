"""What every fault has: a name, and a place on the timeline."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator

from stagestorm.plan.fields import Model, Name, PositiveSeconds, Seconds
from stagestorm.units import parse_share

Family = Literal["tcp", "http", "stage", "process"]
Share = Annotated[float, BeforeValidator(parse_share)]


class BaseFault(Model):
    """`plan.fault_times` has checked and filled in `start` and `duration` by the time of a run."""

    family: ClassVar[Family]
    default_duration: ClassVar[str | None] = None

    name: Name
    start_s: Seconds = 0.0
    duration_s: PositiveSeconds = 0.0
    during: Name | None = None
    every_s: PositiveSeconds | None = None
    until_s: PositiveSeconds | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_for_its_type(cls, data: Any) -> Any:
        return {"name": data.get("type"), **data} if isinstance(data, dict) else data

    @property
    def aim(self) -> str:
        """What it is done to: the name of a dependency, a stage, a function or a process."""
        raise NotImplementedError

    @property
    def spans(self) -> list[tuple[float, float]]:
        """When it is active. With `every`, that is each whole spell that ends by `until`."""
        spells = 1
        if self.every_s and self.until_s:
            spells += int(round((self.until_s - self.start_s - self.duration_s) / self.every_s, 9))
        starts_s = (self.start_s + spell * (self.every_s or 0) for spell in range(spells))
        return [(round(start_s, 9), round(start_s + self.duration_s, 9)) for start_s in starts_s]


class DependencyFault(BaseFault):
    dependency: Name

    @property
    def aim(self) -> str:
        return self.dependency
