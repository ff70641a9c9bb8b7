"""What was seen of the replies: their statuses, and the timing of their tokens."""

from dataclasses import dataclass, replace

import numpy as np

from stagestorm.judge.latency import measure_of
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.percentiles import Samples
from stagestorm.judge.scope import Floats, Mask
from stagestorm.outcomes import FAILED, Outcome

# Better than any real figure. It is finite because numpy interpolates between neighbours.
_BEST_RATE = 1e12


@dataclass(frozen=True)
class Figure:
    """Something that each streamed answer has one of."""

    column: str
    missing: Why
    is_rate: bool = False


TOKEN_FIGURES = {
    "ttft": Figure("first_token_ms", Why.NOT_STREAMED),
    "token_gap": Figure("token_gap_ms", Why.NO_TOKEN_GAP),
    "longest_token_gap": Figure("longest_token_gap_ms", Why.NO_TOKEN_GAP),
    "tokens_per_s": Figure("tokens_per_s", Why.NO_TOKEN_COUNT, is_rate=True),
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


@dataclass(frozen=True)
class TokenValues:
    """One token figure for each request. A request is in at most one of the masks."""

    values: Floats
    """As shown: one that ranks last has the deadline, or no tokens a second."""
    finished: Mask
    failed: Mask
    last: Mask
    """It never got as far as having the figure."""

    def samples(self, which: Mask, values: Floats) -> Samples:
        return Samples(*(values[which & mask] for mask in (self.finished, self.failed, self.last)))


def summarise(requests: Selection, timed: Selection) -> ExchangeSummary | None:
    """Counts are of `requests`, and timings of `timed`. None if there is neither."""
    status, tokens = _known(requests, "status"), _known(requests, "output_tokens")
    if not (len(status) or len(tokens)):
        return None
    codes, counts = np.unique(status, return_counts=True)
    statuses = {str(int(code)): int(count) for code, count in zip(codes, counts, strict=True)}
    spreads = (_spread(timed, name) for name in TOKEN_FIGURES)
    return ExchangeSummary(statuses, int(tokens.sum()) if len(tokens) else None, *spreads)


def status_count(requests: Selection, pattern: str) -> Measure | Unmeasured:
    """`pattern` is like `429` or `5xx`. A request that the harness failed might have had any."""
    status = requests.ledger.column("status")
    if not requests.count(~np.isnan(status)):
        return Unmeasured(Note(Why.NO_STATUS))
    lowest, highest = (int(pattern.replace("x", digit)) for digit in "09")
    seen = requests.count((lowest <= status) & (status <= highest))
    unknown = requests.count(requests.ledger.unreported & np.isnan(status))
    return Measure(seen, seen, seen + unknown, requests.count())


def token_values(ledger: Ledger, name: str) -> TokenValues:
    figure = TOKEN_FIGURES[name]
    values = ledger.column(figure.column)
    has = ~np.isnan(values)
    finished, failed = has & ledger.answered, has & ~ledger.answered
    if name == "ttft":
        # An answer that came whole had its first token then. A refusal was not meant to have any.
        whole = ~has & ledger.answered & np.isnan(ledger.column("output_tokens"))
        refused = ~has & ledger.ended_in([Outcome.BLOCKED])
        values = np.where(has, values, ledger.latency_ms)
        finished, failed = finished | (whole & ~refused), failed | refused
        last = ~finished & ~failed & (ledger.answered | ledger.ended_in(FAILED))
    else:
        failed, last = failed & ~ledger.timed_out, ledger.timed_out
    worst = 0.0 if figure.is_rate else ledger.outline.timeout_s * 1000
    return TokenValues(np.where(last, worst, values), finished, failed, last)


def without_lag(ledger: Ledger, name: str, values: Floats) -> Floats:
    """The figure, had each request left when it was due."""
    if name == "ttft":
        return np.maximum(values - ledger.own_delay_ms, 0.0)
    if TOKEN_FIGURES[name].is_rate:
        net_ms = np.maximum(ledger.latency_ms - ledger.own_delay_ms, 0.001)
        return values * ledger.latency_ms / net_ms
    return values


def token_percentile(requests: Selection, name: str, percent: float) -> Measure | Unmeasured:
    ledger, figure = requests.ledger, TOKEN_FIGURES[name]
    found = token_values(ledger, name)
    # Answers without the figure show that it is not being measured, whatever else timed out.
    if requests.count(ledger.answered) and not _is_measured(requests, name):
        return Unmeasured(Note(figure.missing))
    unknown = ledger.unreported & ~found.finished
    sign, fair = -1 if figure.is_rate else 1, requests.mask & ~unknown
    measure = measure_of(
        # With the sign of a rate turned, less is better for every figure.
        100 - percent if figure.is_rate else percent,
        found.samples(requests.mask, sign * found.values),
        at_best=found.samples(fair, sign * without_lag(ledger, name, found.values)),
        at_worst=found.samples(fair, sign * found.values),
        unknown=requests.count(unknown),
        missing=Note(figure.missing),
        floor=-_BEST_RATE if figure.is_rate else 0.0,
    )
    if isinstance(measure, Unmeasured):
        return measure
    if figure.is_rate:
        seen, low, high = (max(0.0, -v) for v in (measure.observed, measure.high, measure.low))
        return replace(measure, observed=seen, low=low, high=high, at_least=False)
    if name == "ttft" and measure.at_least:
        return replace(measure, note=Note(Why.ON_NO_TOKEN))
    return measure


def _is_measured(requests: Selection, name: str) -> bool:
    columns = [TOKEN_FIGURES[name].column, *(["output_tokens"] if name == "ttft" else [])]
    return any(len(_known(requests, column)) for column in columns)


def _spread(requests: Selection, name: str) -> Spread | None:
    if not _is_measured(requests, name):
        return None
    found, sign = token_values(requests.ledger, name), -1 if TOKEN_FIGURES[name].is_rate else 1
    percents = [percent if sign > 0 else 100 - percent for percent in (5, 50, 95, 99)]
    shown = found.samples(requests.mask, sign * found.values).shown(percents)
    return Spread(*map(abs, shown)) if shown else None


def _known(requests: Selection, column: str) -> Floats:
    values = requests.ledger.column(column)
    return values[requests.mask & ~np.isnan(values)]
