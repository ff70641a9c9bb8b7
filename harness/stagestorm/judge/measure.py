"""What a metric yields: a value, and how far the harness's own trouble leaves it in doubt."""

import math
from dataclasses import dataclass

import numpy as np

from stagestorm.judge.scope import Floats


@dataclass(frozen=True)
class Measure:
    """`low` and `high` are the value with that trouble counted each way. Infinity is a timeout."""

    observed: float
    low: float
    high: float
    samples: int = 0
    at_least: bool = False
    """The true value is above `observed` by an unknown amount."""
    note: str = ""
    doubt: str = "the harness's own trouble (late sends, slow checks, lost requests) decides it"
    """What to say if `low` and `high` lie on different sides of a bound."""

    def divided_by(self, divisor: float) -> "Measure":
        observed, low, high = (v / divisor for v in (self.observed, self.low, self.high))
        return Measure(observed, low, high, self.samples, doubt=self.doubt)


@dataclass(frozen=True)
class Unmeasured:
    reason: str


def lands_on_timeout(finished: int, timeouts: int, percent: float) -> bool:
    rank = round((finished + timeouts - 1) * percent / 100, 9)
    return math.ceil(rank) >= finished


def percentile(finished_ms: Floats, timeouts: int, percent: float) -> float:
    """numpy's percentile, with timeouts ranked above all else. Infinite if it touches one."""
    if lands_on_timeout(len(finished_ms), timeouts, percent):
        return math.inf
    padded = np.concatenate([finished_ms, np.full(timeouts, finished_ms.max())])
    return float(np.percentile(padded, percent, overwrite_input=True))
