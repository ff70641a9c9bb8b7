"""What the trials so far allow a search to claim, and the verdict on that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stagestorm.judge.implied import MAX_SHARE
from stagestorm.outcomes import Verdict
from stagestorm.search.capacity.holds import held_per_s, pace_per_s
from stagestorm.search.capacity.quota import CONFIRMING_S
from stagestorm.search.capacity.steps import (
    REPEATS,
    Level,
    Reading,
    Result,
    believed,
    bracket,
    tidy,
)

Ending = Literal["finished", "budget", "interrupted", "error", "outbound", "unfinished"]
Limit = Literal["target", "harness", "max", "inconclusive", "stopped"]


@dataclass(frozen=True)
class Claim:
    readings: Sequence[Reading]
    ended: Ending
    low: Level | None
    """The highest rate that held, below any that did not."""
    high: Level | None
    """The lowest that did not."""

    @classmethod
    def of(cls, readings: Sequence[Reading], ended: Ending) -> "Claim":
        below, high = bracket(believed(readings))
        if high is None and ended == "finished" and not below:
            high = bracket(readings)[1]  # Even the lowest scouts fell.
        # What holds have shown overrules what short trials have.
        if most := held_per_s(readings) or pace_per_s(readings):
            below = [level for level in below if level.rate_per_s <= most]
        low = next((level for level in reversed(below) if level.count(Result.HELD)), None)
        return cls(readings, ended, low, high)

    @property
    def longest(self) -> Reading | None:
        """Of the trials that held at `low`."""
        held = [r for r in self.low.readings if r.result is Result.HELD] if self.low else []
        return max(held, key=lambda reading: reading.step.duration_s, default=None)

    @property
    def confirmed(self) -> bool:
        held = self.longest
        return bool(held and held.step.duration_s >= CONFIRMING_S and held_per_s(self.readings))

    @property
    def rate_per_s(self) -> float | None:
        """Of full answers. The few errors and fallbacks that any plan may have are left in."""
        if not (held := self.longest):
            return None
        rate = held.step.rate_per_s
        return (
            rate if held.full_share >= 1 - 2 * MAX_SHARE else tidy(rate * held.full_share) or None
        )

    @property
    def limit(self) -> Limit:
        if (high := self.high) is None:
            return "max" if self.ended == "finished" else "stopped"
        surely = any(r.decisive and r.result is Result.BROKE for r in high.readings)
        if surely or 2 * high.count(Result.BROKE) > high.against:
            return "target"
        return "harness" if high.count(Result.HARNESS) else "inconclusive"

    @property
    def broke_at_per_s(self) -> float | None:
        return self.high.rate_per_s if self.high and self.limit == "target" else None

    def verdict(self, base_per_s: float | None) -> Verdict:
        """Whether the target gives full answers at its base load, or with no base, at any load."""
        rate, broke_at, base = self.rate_per_s, self.broke_at_per_s, base_per_s or 0
        if self.ended not in ("finished", "budget"):
            return Verdict.INCONCLUSIVE
        if rate and rate >= base:
            return Verdict.PASS if self.confirmed else Verdict.INCONCLUSIVE
        if broke_at and (self.ended == "finished" or (broke_at <= base and self._broke_by(base))):
            return Verdict.FAIL
        return Verdict.INCONCLUSIVE

    def _broke_by(self, rate_per_s: float) -> bool:
        """Firmly, at that rate or below."""
        broke = [r for r in believed(self.readings) if r.result is Result.BROKE]
        broke = [reading for reading in broke if reading.step.rate_per_s <= rate_per_s]
        return len(broke) >= REPEATS or any(reading.decisive for reading in broke)
