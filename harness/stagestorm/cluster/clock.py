"""How far a node's clock is from the coordinator's, and how sure that is.

The node read its clock at some moment of a round trip, so each trip bounds the offset to an
interval as wide as the trip was long. The narrowest before the load is used for the whole run.
"""

import math


class Clock:
    def __init__(self) -> None:
        self.offset_s = 0.0
        """The node's reading minus the coordinator's."""
        self.error_s = math.inf
        self.drift_s = 0.0
        """The most by which a later trip has proved the offset wrong."""

    def measure(self, asked_at: float, read_at: float, answered_at: float) -> None:
        offset_s, error_s = _bounds(asked_at, read_at, answered_at)
        if error_s < self.error_s:
            self.offset_s, self.error_s = offset_s, error_s

    def verify(self, asked_at: float, read_at: float, answered_at: float) -> None:
        offset_s, error_s = _bounds(asked_at, read_at, answered_at)
        self.drift_s = max(self.drift_s, abs(offset_s - self.offset_s) - error_s)

    @property
    def doubt_s(self) -> float:
        return max(self.error_s, self.drift_s)


def _bounds(asked_at: float, read_at: float, answered_at: float) -> tuple[float, float]:
    return read_at - (asked_at + answered_at) / 2, (answered_at - asked_at) / 2
