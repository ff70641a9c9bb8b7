"""The states that faults and breakers went through, in bounded memory."""

from collections.abc import Iterable
from itertools import groupby, pairwise

Change = tuple[float, int]
Span = tuple[float, float, int]

OFF, HALF_OPEN, ON = 0, 1, 2
"""A closed breaker is off, and an open one is on."""

_MAX_HELD = 4000


class History:
    """It starts off. Changes may arrive in any order."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.merged = False
        """Changes came too thick to keep apart."""

    def add(self, at_s: float, state: int) -> None:
        self.changes.append((at_s, state))
        if len(self.changes) > _MAX_HELD:
            self.thin(_MAX_HELD // 2)

    def thin(self, most: int) -> None:
        """Cuts time into cells, and keeps of each its worst state and its last."""
        if len(self.changes) <= most:
            return
        changes = _in_order(self.changes)
        first_s = changes[0][0]
        cell_s = (changes[-1][0] - first_s) / max(1, most // 2 - 1) or 1.0
        self.changes, self.merged = [], True
        for _, cell in groupby(changes, lambda change: (change[0] - first_s) // cell_s):
            inside = list(cell)
            self.changes += dict.fromkeys([max(inside, key=lambda change: change[1]), inside[-1]])

    def spans(self, end_s: float) -> list[Span]:
        """The times for which it was not off."""
        runs = (next(run) for _, run in groupby(_in_order(self.changes), lambda c: c[1]))
        return [
            (round(max(0.0, from_s), 3), round(max(0.0, min(to_s, end_s)), 3), state)
            for (from_s, state), (to_s, _) in pairwise([*runs, (end_s, OFF)])
            if state != OFF and from_s <= end_s
        ]


def share_out(histories: Iterable[History], most: int) -> None:
    """Thin the busiest, until together they have about `most` changes."""
    waiting = sorted(histories, key=lambda history: -len(history.changes))
    while waiting:
        share = max(4, most // len(waiting))
        (history := waiting.pop()).thin(share)
        most -= len(history.changes)


def _in_order(changes: list[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: change[0])
