"""Faults on the connections to a dependency."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stagestorm.plan.faults.base import DependencyFault, Family, Share
from stagestorm.plan.fields import PositiveSeconds, Seconds
from stagestorm.units import parse_bytes

Stream = Literal["downstream", "upstream"]
"""Toxiproxy's words for replies and requests."""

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
    # `Mb` is how megabits are written, and reading it as bytes would be 8 times too kind.
    match = re.fullmatch(r"(.*(?:B|(?<![KMG])b))\s*/\s*s", str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not in bytes a second. Write one like 64KB/s or 2MB/s.")
    if (count := _whole_bytes(match[1])) < 1000:
        raise ValueError("must be at least 1KB/s. For less, use `slice` with a `delay`.")
    return count


_Delay = Annotated[PositiveSeconds, AfterValidator(_not_endless)]
_DelayOrNone = Annotated[Seconds, AfterValidator(_not_endless)]
_Bytes = Annotated[int, BeforeValidator(_whole_bytes)]


class _Tcp(DependencyFault):
    family: ClassVar[Family] = "tcp"


class _OnStreams(_Tcp):
    direction: Literal["replies", "requests", "both", "downstream", "upstream"] = "replies"
    share: Share = 1.0
    """Of connections, not of requests."""

    @property
    def streams(self) -> tuple[Stream, ...]:
        if self.direction == "both":
            return "downstream", "upstream"
        return ("upstream",) if self.direction in ("requests", "upstream") else ("downstream",)


class Latency(_OnStreams):
    """Delays data by `delay`, give or take `jitter`."""

    type: Literal["latency"]
    delay_s: _Delay
    jitter_s: _DelayOrNone = 0.0


class Timeout(_OnStreams):
    """The dependency goes silent. Its connections stay open, and are closed when this ends."""

    type: Literal["timeout"]


class Disconnect(_Tcp):
    """Closes every connection to the dependency and refuses new ones."""

    share: ClassVar[float] = 1.0

    type: Literal["disconnect"]


class Reset(_OnStreams):
    """Drops a connection as soon as it carries data."""

    type: Literal["reset"]


class Bandwidth(_OnStreams):
    """Holds each connection to `rate`."""

    type: Literal["bandwidth"]
    bytes_per_s: Annotated[int, BeforeValidator(_bytes_a_second)] = Field(alias="rate")


class SlowClose(_OnStreams):
    """One side's close reaches the other only after `delay`."""

    type: Literal["slow_close"]
    delay_s: _Delay


class Slice(_OnStreams):
    """Data arrives in pieces of at most `size` plus `variation`, each followed by `delay`."""

    type: Literal["slice"]
    size_bytes: _Bytes = Field(alias="size")
    variation_bytes: _Bytes = Field(0, alias="variation")
    # With no pause, the pieces mostly join up again before the client reads them.
    delay_s: _DelayOrNone = 0.001

    @model_validator(mode="after")
    def _makes_progress(self) -> Self:
        """On either of these, Toxiproxy can split for ever, and crash."""
        if self.size_bytes < 1:
            raise ValueError("`size` must be at least 1B.")
        if self.variation_bytes >= self.size_bytes:
            raise ValueError("`variation` must be less than `size`.")
        return self


class Cut(_OnStreams):
    """Closes a connection once it has carried `after` bytes under this fault."""

    type: Literal["cut"]
    after_bytes: _Bytes = Field(alias="after")


TcpFault = Latency | Timeout | Disconnect | Reset | Bandwidth | SlowClose | Slice | Cut
