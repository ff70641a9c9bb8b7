"""The types with which a metric is declared, and the result of measuring one."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Literal

from stagestorm import units
from stagestorm.judge.grammar import Observable
from stagestorm.judge.notes import Note, Why
from stagestorm.outcomes import Outcome

_HARNESS = Note(Why.HARNESS)


@dataclass(frozen=True)
class Measure:
    """A value, and the range that it could have had if the harness had made no errors.

    Infinity stands for a timeout, or for an end of the range that is not known.
    """

    observed: float
    low: float
    high: float
    samples: int = 0
    at_least: bool = False
    """The true value is above `observed` by an unknown amount."""
    note: Note | None = None
    if_undecided: Note = _HARNESS
    """What to say if `low` and `high` lie on different sides of a bound."""

    @classmethod
    def exact(cls, value: float, samples: int = 0, note: Note | None = None) -> "Measure":
        return cls(value, value, value, samples, note=note)

    def divided_by(self, divisor: float) -> "Measure":
        observed, low, high = (v / divisor for v in (self.observed, self.low, self.high))
        return replace(self, observed=observed, low=low, high=high)


@dataclass(frozen=True)
class Unmeasured:
    reason: Note


@dataclass(frozen=True)
class Unit:
    """How a bound is read, and how an observed value is shown. `name` is for summary.json."""

    name: str
    parse: Callable[[str], float]
    format: Callable[[float], str]


def _parse_count(text: str) -> float:
    if text.endswith("%"):
        raise ValueError("this is a count. For a share, add _rate to the metric's name.")
    return units.parse_number(text)


def _parse_per_s(text: str) -> float:
    return units.parse_per_s(text if text[-1].isalpha() else f"{text}/s")


def _parse_any(text: str) -> float:
    return units.parse_share(text) if text.endswith("%") else units.parse_number(text)


MS = Unit("ms", lambda text: round(units.parse_duration_s(text) * 1000, 6), units.format_ms)
SECONDS = Unit("s", units.parse_duration_s, units.format_s)
SHARE = Unit("share", units.parse_share, units.format_share)
COUNT = Unit("count", _parse_count, units.format_number)
PER_SECOND = Unit("per_s", _parse_per_s, lambda value: f"{units.format_number(value)}/s")
BYTES = Unit("bytes", units.parse_bytes, units.format_bytes)
NUMBER = Unit("number", _parse_any, partial(units.format_number, digits=4))
FACTOR = Unit("number", lambda text: units.parse_number(text.rstrip("x×")), units.format_number)


class Shown(Enum):
    """Which table has a metric's column, and when."""

    ALWAYS = auto()
    """The table of windows."""
    IF_MEASURED = auto()
    """The table of windows, in a run that has a value for it."""
    WITH_FAULTS = auto()
    """The table of how the target coped."""
    HTML_ONLY = auto()
    """The same table, but not in the terminal or in Markdown."""


@dataclass(frozen=True)
class Reported:
    """How a metric is reported for the whole run and for each window."""

    key: str
    """Its key in summary.json."""
    heading: str
    shown: Shown = Shown.IF_MEASURED


@dataclass(frozen=True)
class Compared:
    """How `stagestorm compare` judges a change in a metric."""

    min_change: float
    """A smaller change never matters, whatever the tolerance."""
    large_change: float
    """A change of this size that also doubles the value is never dismissed as chance."""
    by_ratio: bool = False
    """Its noise grows with its size, so logarithms are compared."""
    min_requests: int = 0
    """A run needs this many requests for its value to mean anything."""
    assumed_sd: float | None = None
    """The least noise of one run's value; relative to the value if `by_ratio`. With None, the
    noise is estimated from blocks of time, which suits an average over the requests."""


@dataclass(frozen=True)
class Metric:
    name: str
    unit: Unit
    measure: Callable[..., Measure | Unmeasured] | None
    """Takes a `Selection` of requests, and `stage=`, `dependency=` or `window=` if the clause has
    one that applies. None if the metric is only compared, and no plan can bound it."""
    _: KW_ONLY
    qualifiers: tuple[str, ...] = ("tag",)
    needs: Observable | None = None
    """What the target must show. A run with a bound that needs MEMORY starts cold."""
    higher_is_better: bool = False
    reported: Reported | None = None
    compared: Compared | None = None
    outcomes: tuple[Outcome, ...] = ()
    """For a count, share or rate of requests: the outcomes that it counts."""
    tail: float | None = None
    """For a percentile: the share of requests beyond it."""
    after_fault: bool = False
    """It can only be written as `METRIC … after FAULT`."""
    relation: Literal["during", "after"] | None = None
    """It is a time from the start or from the end of a window, so its clause must name one."""
    handles_harness_down: bool = False
    """Its `low` and `high` allow for the requests in `Ledger.harness_down`. If not, a broken
    bound is inconclusive when its window has such requests."""
