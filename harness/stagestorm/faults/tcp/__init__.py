"""Faults on the connections to a dependency. Toxiproxy injects them, or the embedded proxy."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stagestorm.errors import Problem, suggest
from stagestorm.plan.fault import DependencyFault, Hints, Share, Suggestion
from stagestorm.plan.fields import PositiveSeconds, Seconds
from stagestorm.record.manifest import Window
from stagestorm.units import parse_bytes

if TYPE_CHECKING:
    from stagestorm.plan.model import Plan

Stream = Literal["downstream", "upstream"]
"""Toxiproxy's words for replies and requests."""
ToxicSpec = tuple[str, dict[str, int]]
"""The type of one of Toxiproxy's toxics, and its attributes."""
TOXIC_ATTRIBUTES = {
    "latency": ("latency", "jitter"),
    "bandwidth": ("rate",),
    "slicer": ("average_size", "size_variation", "delay"),
    "slow_close": ("delay",),
    "limit_data": ("bytes",),
    "reset_peer": ("timeout",),
    "timeout": ("timeout",),
}
"""By type, in the order in which data passes through the toxics."""

# Far below where Toxiproxy's 64-bit sums overflow, which can crash it.
_MAX_S = 31 * 24 * 3600
_MAX_BYTES = 10**12


def _not_endless(seconds: float) -> float:
    if seconds > _MAX_S:
        raise ValueError("is more than the limit of 31 days.")
    return seconds


def _whole_bytes(value: object) -> int:
    if str(value).strip().isdecimal() and int(str(value)) == 0:
        return 0
    if str(value).strip().isdecimal():
        raise ValueError(f"{value} has no unit. Write {value}B or {value}KB.")
    count = round(parse_bytes(str(value)))
    if count > _MAX_BYTES:
        raise ValueError("is more than the limit of 1,000GB.")
    return count


def _bytes_a_second(value: object) -> int:
    # `Mb` is how megabits are written, and reading it as bytes would allow 8 times the rate.
    match = re.fullmatch(r"(.*(?:B|(?<![KMG])b))\s*/\s*s", str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not in bytes a second. Write one like 64KB/s or 2MB/s.")
    if (count := _whole_bytes(match[1])) < 1000:
        raise ValueError("must be at least 1KB/s. For less, use `slice` with a `delay`.")
    return count


_Delay = Annotated[PositiveSeconds, AfterValidator(_not_endless)]
_DelayOrNone = Annotated[Seconds, AfterValidator(_not_endless)]
_Bytes = Annotated[int, BeforeValidator(_whole_bytes)]


def _whole_ms(seconds: float) -> int:
    """A fault must not round to nothing."""
    return max(1, round(seconds * 1000))


class TcpFault(DependencyFault):
    """By itself, it closes the proxy's port. Every other TCP fault is a `ToxicFault`."""

    family = "tcp"
    only_slows: ClassVar[bool] = False
    """Every call still gets through, so the HTTP proxy behind it counts them all."""

    def __hash__(self) -> int:
        """The proxies keep faults in sets, and a subclass may have a key that holds a list."""
        return hash(self.name)

    def toxic(self) -> ToxicSpec | None:
        return None

    @property
    def closes_port(self) -> bool:
        return self.toxic() is None

    @property
    def streams(self) -> tuple[Stream, ...]:
        return ("downstream",)

    @property
    def connection_share(self) -> float:
        return 1.0

    @property
    def acts_after_bytes(self) -> int:
        """How much a connection must carry before the fault has any effect on it."""
        return 0

    def window(self) -> Window:
        return replace(super().window(), connections="slowed" if self.only_slows else "broken")


class ToxicFault(TcpFault):
    """Switches on one toxic, in one direction or both."""

    direction: Literal["replies", "requests", "both", "downstream", "upstream"] = "replies"
    share: Share = 1.0
    """Of connections, not of requests."""

    def toxic(self) -> ToxicSpec:
        raise NotImplementedError

    @property
    def streams(self) -> tuple[Stream, ...]:
        if self.direction == "both":
            return "downstream", "upstream"
        return ("upstream",) if self.direction in ("requests", "upstream") else ("downstream",)

    @property
    def connection_share(self) -> float:
        return self.share

    def problems(self, plan: "Plan") -> Iterator[Problem]:
        yield from super().problems(plan)
        kind, attributes = self.toxic()
        if (names := TOXIC_ATTRIBUTES.get(kind)) is None:
            hint = suggest(kind, TOXIC_ATTRIBUTES)
            yield Problem(f"asks Toxiproxy for the unknown toxic '{kind}'. {hint}", ("type",))
        elif {name: type(value) for name, value in attributes.items()} != dict.fromkeys(names, int):
            message = f"its toxic() gives {attributes}, but {kind} takes an int for each of: "
            yield Problem(f"{message}{', '.join(names)}.", ("type",))


class Latency(ToxicFault):
    """Delays data by `delay`, give or take `jitter`."""

    only_slows = True
    explore = Hints([Suggestion("tcp", rank=10, needs_delay=True)])

    type: Literal["latency"]
    delay_s: _Delay
    jitter_s: _DelayOrNone = 0.0

    def toxic(self) -> ToxicSpec:
        jitter_ms = round(self.jitter_s * 1000)
        return "latency", {"latency": _whole_ms(self.delay_s), "jitter": jitter_ms}


class Timeout(ToxicFault):
    """The dependency goes silent. Its connections stay open, and are closed when this ends."""

    explore = Hints(
        [Suggestion("http", main=True, rank=30), Suggestion("tcp", main=True, rank=30)], hangs=True
    )

    type: Literal["timeout"]

    def toxic(self) -> ToxicSpec:
        return "timeout", {"timeout": 0}


class Disconnect(TcpFault):
    """Closes every connection to the dependency and refuses new ones."""

    explore = Hints([Suggestion("tcp", main=True, rank=20), Suggestion("http", rank=10)])

    type: Literal["disconnect"]


class Reset(ToxicFault):
    """Drops a connection as soon as it carries data."""

    type: Literal["reset"]

    def toxic(self) -> ToxicSpec:
        return "reset_peer", {"timeout": 0}


class Bandwidth(ToxicFault):
    """Holds each connection to `rate`."""

    only_slows = True

    type: Literal["bandwidth"]
    bytes_per_s: Annotated[int, BeforeValidator(_bytes_a_second)] = Field(alias="rate")

    def toxic(self) -> ToxicSpec:
        return "bandwidth", {"rate": round(self.bytes_per_s / 1000)}


class SlowClose(ToxicFault):
    """One side's close reaches the other only after `delay`."""

    only_slows = True

    type: Literal["slow_close"]
    delay_s: _Delay

    def toxic(self) -> ToxicSpec:
        return "slow_close", {"delay": _whole_ms(self.delay_s)}


class Slice(ToxicFault):
    """Data arrives in pieces of at most `size` plus `variation`, each followed by `delay`."""

    only_slows = True

    type: Literal["slice"]
    size_bytes: _Bytes = Field(alias="size")
    variation_bytes: _Bytes = Field(0, alias="variation")
    # With no pause, the pieces mostly join up again before the client reads them.
    delay_s: _DelayOrNone = 0.001

    @model_validator(mode="after")
    def _makes_progress(self) -> Self:
        """With either of these mistakes, Toxiproxy recurses without end and crashes."""
        if self.size_bytes < 1:
            raise ValueError("`size` must be at least 1B.")
        if self.variation_bytes >= self.size_bytes:
            raise ValueError("`variation` must be less than `size`.")
        return self

    def toxic(self) -> ToxicSpec:
        sizes = {"average_size": self.size_bytes, "size_variation": self.variation_bytes}
        return "slicer", {**sizes, "delay": round(self.delay_s * 1e6)}


class Cut(ToxicFault):
    """Closes a connection once it has carried `after` bytes under this fault."""

    type: Literal["cut"]
    after_bytes: _Bytes = Field(alias="after")

    def toxic(self) -> ToxicSpec:
        return "limit_data", {"bytes": self.after_bytes}

    @property
    def acts_after_bytes(self) -> int:
        return self.after_bytes
