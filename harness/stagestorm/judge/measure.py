"""What a metric yields: a value, and how far the harness's own trouble leaves it in doubt."""

from dataclasses import dataclass, replace

from stagestorm.judge.notes import Note, Why

_HARNESS = Note(Why.HARNESS)


@dataclass(frozen=True)
class Measure:
    """`low` and `high` are the value with that trouble counted each way. Infinity is a timeout."""

    observed: float
    low: float
    high: float
    samples: int = 0
    at_least: bool = False
    """The true value is above `observed` by an unknown amount."""
    note: Note | None = None
    doubt: Note = _HARNESS
    """What to say if `low` and `high` lie on different sides of a bound."""

    def divided_by(self, divisor: float) -> "Measure":
        observed, low, high = (v / divisor for v in (self.observed, self.low, self.high))
        return replace(self, observed=observed, low=low, high=high)


@dataclass(frozen=True)
class Unmeasured:
    reason: Note
