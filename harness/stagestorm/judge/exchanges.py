"""What was seen of a server's replies: their statuses, and the timing of their tokens."""

import math
from dataclasses import dataclass

import numpy as np

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured, percentile
from stagestorm.judge.scope import Floats, Mask
from stagestorm.outcomes import Kind

# Better than any real figure. It is finite because numpy interpolates between neighbours.
_BEST_RATE = 1e12


@dataclass(frozen=True)
class Figure:
    """Something that each answer of an `openai` target has one of."""

    column: str
    missing: str
    is_rate: bool = False


_NO_GAP = "no answer in it was streamed in more than one token"
TOKEN_FIGURES = {
    "ttft": Figure("first_token_ms", "no answer in it had a token"),
    "token_gap": Figure("token_gap_ms", _NO_GAP),
    "longest_token_gap": Figure("longest_token_gap_ms", _NO_GAP),
    "tokens_per_s": Figure("tokens_per_s", "no answer in it had a count of tokens", is_rate=True),
}


@dataclass(frozen=True)
class Spread:
    p5: float
    p50: float
    p95: float
    p99: float


@dataclass(frozen=True)
class ExchangeSummary:
    """A figure is None where there was nothing to measure."""

    statuses: dict[str, int]
    output_tokens: int | None = None
    ttft_ms: Spread | None = None
    token_gap_ms: Spread | None = None
    longest_token_gap_ms: Spread | None = None
    tokens_per_s: Spread | None = None


def summarise(requests: Selection) -> ExchangeSummary | None:
    """None if none of the requests got an HTTP status."""
    status = _known(requests, "status")
    if not len(status):
        return None
    codes, counts = np.unique(status, return_counts=True)
    statuses = {str(int(code)): int(count) for code, count in zip(codes, counts, strict=True)}
    if not len(tokens := _known(requests, "output_tokens")):
        return ExchangeSummary(statuses, ttft_ms=_spread(requests, "ttft"))
    spreads = (_spread(requests, name) for name in TOKEN_FIGURES)
    return ExchangeSummary(statuses, int(tokens.sum()), *spreads)


def status_count(requests: Selection, pattern: str) -> Measure | Unmeasured:
    """`pattern` is like `429` or `5xx`. A request that the harness failed might have had any."""
    status = requests.ledger.column("status")
    if not requests.count(~np.isnan(status)):
        return Unmeasured("no request in it got an HTTP status")
    lowest, highest = (int(pattern.replace("x", digit)) for digit in "09")
    seen = requests.count((lowest <= status) & (status <= highest))
    unknown = requests.count(_trouble(requests.ledger) & np.isnan(status))
    return Measure(seen, seen, seen + unknown, requests.count())


def token_percentile(requests: Selection, name: str, percent: float) -> Measure | Unmeasured:
    """Covers answers and timeouts, as latency does. A timeout ranks as worse than any answer."""
    ledger, figure = requests.ledger, TOKEN_FIGURES[name]
    values, (measured, timed_out) = ledger.column(figure.column), _covered(requests, name)
    timeouts = int(timed_out.sum())
    # Answers without the figure show that it is not being measured, whatever else timed out.
    if not measured.any() and (requests.count(ledger.answered) or not timeouts):
        return Unmeasured(figure.missing)
    unknown = requests.count(_trouble(ledger) & ~measured)
    own_timeouts = int((timed_out & ~_trouble(ledger)).sum())
    # With the sign of a rate turned, less is better for every figure.
    sign, best = (-1, -_BEST_RATE) if figure.is_rate else (1, 0.0)
    rank = 100 - percent if figure.is_rate else percent
    as_seen, excused = sign * values[measured], sign * _without_lag(ledger, name, measured)
    at_best = percentile(np.concatenate([excused, np.full(unknown, best)]), own_timeouts, rank)
    at_worst = percentile(as_seen, own_timeouts + unknown, rank)
    on_timeout = math.isinf(percentile(as_seen, timeouts, rank))
    if figure.is_rate:
        at_best, at_worst = max(0.0, -at_best), max(0.0, -at_worst)
    return Measure(
        observed=float(np.percentile(_shown(requests, name), percent)),
        low=min(at_best, at_worst),
        high=max(at_best, at_worst),
        samples=len(as_seen) + timeouts,
        at_least=on_timeout and not figure.is_rate,
        note="it lands on a timeout" if on_timeout else "",
    )


def _covered(requests: Selection, name: str) -> tuple[Mask, Mask]:
    """The requests that have the figure, and those that timed out before they had it."""
    ledger = requests.ledger
    settled = ledger.answered | ledger.timed_out if name == "ttft" else ledger.answered
    measured = requests.mask & settled & ~np.isnan(ledger.column(TOKEN_FIGURES[name].column))
    return measured, requests.mask & ledger.timed_out & ~measured


def _shown(requests: Selection, name: str) -> Floats:
    """The samples, with a timeout shown as the deadline, or as no tokens a second."""
    ledger, figure = requests.ledger, TOKEN_FIGURES[name]
    measured, timed_out = _covered(requests, name)
    worst = 0.0 if figure.is_rate else ledger.outline.timeout_s * 1000
    values = ledger.column(figure.column)[measured]
    return np.concatenate([values, np.full(int(timed_out.sum()), worst)])


def _spread(requests: Selection, name: str) -> Spread | None:
    if not _covered(requests, name)[0].any():
        return None
    return Spread(*map(float, np.percentile(_shown(requests, name), [5, 50, 95, 99])))


def _without_lag(ledger: Ledger, name: str, among: Mask) -> Floats:
    """The figure, had the request left when it was due."""
    values = ledger.column(TOKEN_FIGURES[name].column)[among]
    lag_ms = ledger.own_delay_ms[among]
    if name == "ttft":
        values = np.maximum(values - lag_ms, 0.0)
    elif TOKEN_FIGURES[name].is_rate:
        latency_ms = ledger.latency_ms[among]
        values = values * latency_ms / np.maximum(latency_ms - lag_ms, 0.001)
    return values


def _trouble(ledger: Ledger) -> Mask:
    """An actor that is blocked or dead says nothing of what the server sent it."""
    return ledger.trouble | ledger.of_kind([Kind.ACTOR_BLOCKED, Kind.ACTOR_DIED])


def _known(requests: Selection, column: str) -> Floats:
    values = requests.ledger.column(column)
    return values[requests.mask & ~np.isnan(values)]
