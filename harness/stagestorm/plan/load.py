"""The `load` section of a plan."""

from collections.abc import Collection
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from stagestorm.plan.fields import (
    Encoding,
    Model,
    Name,
    Number,
    PerSecond,
    PositiveSeconds,
    RateOrMultiple,
    Seconds,
    Text,
    Whole,
)

# The key that makes a load one kind, and the other keys that the kind takes.
_KINDS = {
    "locustfile": {"users", "spawn_rate", "host", "service", "options"},
    "trace": {"speed", "time_column", "time_unit", "date_order", "encoding", "workers"},
    "users": {"think"},
    "phases": {"base", "arrivals", "workers"},
    "profile": {"base", "arrivals", "workers"},
}
_FOR_EVERY_KIND = {"duration", "warmup"}

_SOLE_PHASE = {"trace": "trace", "users": "users", "locustfile": "locust"}
"""The name of the only window of each kind of load that has no phases."""


class Phase(Model):
    """A steady rate, or with `to`, a straight ramp from `rate` to `to`."""

    name: Name
    rate: RateOrMultiple
    to: RateOrMultiple | None = None
    duration_s: PositiveSeconds
    warmup: bool = False


def _kind_of(keys: Collection[str]) -> str | None:
    return next((kind for kind in _KINDS if kind in keys), None)


class Load(Model):
    """When requests are sent: by phases, a profile, a trace, closed-loop users or a locustfile."""

    duration_s: PositiveSeconds | None = None
    warmup_s: Seconds = 0.0
    workers: Whole | None = Field(None, ge=1, le=64)

    profile: Text | None = None
    base_per_s: PerSecond | None = None
    arrivals: Literal["poisson", "uniform", "bursty"] = "poisson"
    phases: list[Phase] = Field([], min_length=1)

    trace: Text | None = Field(None, min_length=1)
    speed: Number = Field(1.0, ge=1e-6, le=1e9)
    time_column: Text | None = None
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    encoding: Encoding | None = None

    users: Whole | None = Field(None, ge=1, le=100_000)
    think_s: Seconds = 0.0

    locustfile: Text | None = Field(None, min_length=1)
    spawn_rate: Number | None = Field(None, gt=0)
    host: Text | None = None
    service: Name | None = None
    options: dict[Text, Text | list[Text]] = {}

    @property
    def sole_phase(self) -> str | None:
        return _SOLE_PHASE.get(_kind_of(self.given_not_null) or "")

    @property
    def has_multiples(self) -> bool:
        """Whether any rate is a multiple of `base`."""
        return any(rate and rate.relative for p in self.phases for rate in (p.rate, p.to))

    @property
    def is_complete(self) -> bool:
        """False if its profile was not found, or if it has multiples and no base."""
        return self.profile is None and (self.base_per_s is not None or not self.has_multiples)

    @model_validator(mode="before")
    @classmethod
    def _shorthands(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if isinstance(data.get("phases"), list):
            phases = [
                {"name": f"phase-{number}", **phase} if isinstance(phase, dict) else phase
                for number, phase in enumerate(data["phases"], 1)
            ]
            data = {**data, "phases": phases}
        if isinstance(data.get("speed"), str):
            data = {**data, "speed": data["speed"].rstrip("xX× ")}
        if isinstance(data.get("spawn_rate"), str):
            data = {**data, "spawn_rate": data["spawn_rate"].removesuffix("/s")}
        return data

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        given = self.given_not_null
        if (kind := _kind_of(given)) is None:
            raise ValueError("needs one of profile, phases, trace, users and locustfile.")
        if strays := sorted(given - {kind} - _KINDS[kind] - _FOR_EVERY_KIND):
            takes = ", ".join(sorted(_KINDS[kind] | _FOR_EVERY_KIND))
            raise ValueError(f"has {kind}, which does not go with {strays[0]}. It takes: {takes}.")
        if self.host and self.service:
            raise ValueError("has both host and service. Keep one.")
        warm = [phase.warmup for phase in self.phases]
        if warm != sorted(warm, reverse=True):
            raise ValueError("has a warm-up phase after one that is not. Warm-up comes first.")
        return self
