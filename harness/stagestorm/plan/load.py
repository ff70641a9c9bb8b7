"""The `load` section of a plan."""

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


class Phase(Model):
    """A steady rate, or with `to`, a straight ramp from `rate` to `to`."""

    name: Name
    rate: RateOrMultiple
    to: RateOrMultiple | None = None
    duration_s: PositiveSeconds
    warmup: bool = False


def with_phase_names(phases: list[Any]) -> list[Any]:
    return [
        {"name": f"phase-{number}", **phase} if isinstance(phase, dict) else phase
        for number, phase in enumerate(phases, 1)
    ]


def kind_of(keys: Any) -> str | None:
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
    def is_complete(self) -> bool:
        """False with a profile that was not found, or with multiples of no base."""
        rates = (rate for phase in self.phases for rate in (phase.rate, phase.to) if rate)
        has_base = self.base_per_s is not None or not any(rate.relative for rate in rates)
        return has_base and self.profile is None

    @model_validator(mode="before")
    @classmethod
    def _shorthands(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if isinstance(data.get("phases"), list):
            data = {**data, "phases": with_phase_names(data["phases"])}
        if isinstance(data.get("speed"), str):
            data = {**data, "speed": data["speed"].rstrip("xX× ")}
        if isinstance(data.get("spawn_rate"), str):
            data = {**data, "spawn_rate": data["spawn_rate"].removesuffix("/s")}
        return data

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        fields = type(self).model_fields
        given = {fields[n].alias for n in self.model_fields_set if getattr(self, n) is not None}
        if (kind := kind_of(given)) is None:
            raise ValueError("needs one of profile, phases, trace, users and locustfile.")
        if strays := sorted(map(str, given - {kind} - _KINDS[kind] - _FOR_EVERY_KIND)):
            takes = ", ".join(sorted(_KINDS[kind] | _FOR_EVERY_KIND))
            raise ValueError(f"has {kind}, which does not go with {strays[0]}. It takes: {takes}.")
        if self.host and self.service:
            raise ValueError("has both host and service. Keep one.")
        warm = [phase.warmup for phase in self.phases]
        if warm != sorted(warm, reverse=True):
            raise ValueError("has a warm-up phase after one that is not. Warm-up comes first.")
        return self
