"""How far chance alone could move the difference between the two sides' means.

A run's value varies for two reasons: its requests are a sample, which its blocks of time show,
and runs differ as wholes, which only their scatter shows. The two are estimated apart, since
three runs a side give the scatter only four degrees of freedom, and the blocks give many more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from stagestorm.judge.scope import Floats
from stagestorm.search.compare.readings import BLOCKS, Reading

ENOUGH_RUNS = 3

_MAX_DEGREES = 200
_MAX_ALIKE = 0.7


@dataclass(frozen=True)
class Noise:
    """Variances of one run's value."""

    independent: float
    """If requests were independent."""
    within: float
    within_degrees: float
    between: float
    runs: tuple[int, int]

    def reach(self, alpha: float) -> float:
        """What the difference exceeds by chance with probability `alpha`, by Satterthwaite."""
        if not (total := self.within + self.between):
            return 0.0
        # With fewer runs the scatter is used for what it is worth, and the answer says so.
        between_degrees = max(sum(self.runs), 2 * ENOUGH_RUNS) - 2
        degrees = 1 / (
            (self.within / total) ** 2 / self.within_degrees
            + (self.between / total) ** 2 / between_degrees
        )
        return student_t(alpha, round(min(degrees, _MAX_DEGREES), 1)) * self._error(total)

    def naive_reach(self, alpha: float) -> float:
        return student_t(alpha, _MAX_DEGREES) * self._error(self.independent)

    def _error(self, variance: float) -> float:
        return math.sqrt(variance * (1 / self.runs[0] + 1 / self.runs[1]))


def noise_of(sides: Sequence[Sequence[Reading]], values: Sequence[Floats]) -> Noise:
    """`values` are the readings' own, on the scale on which they are compared."""
    a, b = sides
    # What runs have in common, such as a ramp or a fault, is the plan and not chance.
    groups = [a, b] if min(len(a), len(b)) > 1 else [[*a, *b]]
    degrees = sum(len(group) - 1 for group in groups) * (BLOCKS - 1)
    squares = products = 0.0
    for group in groups:
        pulls = np.array([reading.pulls for reading in group])
        slopes = np.array([[reading.slope] for reading in group])
        pulls = (pulls - pulls.mean(axis=0)) * slopes
        squares += float((pulls**2).sum())
        products += float((pulls[:, 1:] * pulls[:, :-1]).sum())
    # Blocks that are too short are alike in their turn, and then count for fewer, as in AR(1).
    alike = min(max(products / squares + 1 / BLOCKS, 0.0), _MAX_ALIKE) if squares else 0.0
    for_one = (1 + alike) / (1 - alike)
    independent = _pooled([sum(r.least_variance for r in side) / len(side) for side in sides], a, b)
    within = max(independent, for_one * squares * BLOCKS / degrees)
    within_degrees = degrees / (1 + alike) if squares else _MAX_DEGREES
    scatter = sum(float(((side - side.mean()) ** 2).sum()) for side in values)
    between = max(0.0, scatter / max(1, len(a) + len(b) - 2) - within)
    return Noise(independent, within, within_degrees, between, (len(a), len(b)))


def _pooled(variances: Sequence[float], a: Sequence[Reading], b: Sequence[Reading]) -> float:
    """The side with fewer runs has more to say in the difference."""
    return (variances[0] * len(b) + variances[1] * len(a)) / (len(a) + len(b))


@cache
def student_t(alpha: float, degrees: float) -> float:
    """The value that Student's t exceeds with probability `alpha`.

    With t = √degrees × cot(x), the density of x on (0, π) is sin(x) ** (degrees - 1).
    """
    edges = np.linspace(0, math.pi / 2, 2001)
    mass = np.cumsum(np.sin((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) / math.tan(np.interp(2 * alpha * mass[-1], mass, edges[1:]))
