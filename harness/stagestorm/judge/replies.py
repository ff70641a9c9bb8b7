"""The HTTP statuses of the target's replies, and the timing of their tokens."""

from dataclasses import dataclass, replace

import numpy as np

from stagestorm.judge.calls import has_status
from stagestorm.judge.latency import Samples, measure_of
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.outcomes import Outcome
from stagestorm.record.tables import Floats, Mask

# Better than any real figure. It is finite because numpy interpolates between neighbours.
_BEST_RATE = 1e12


@dataclass(frozen=True)
class TokenFigure:
    """A figure that each streamed answer has, such as its time to first token."""

    column: str
    missing: Why
    is_rate: bool = False


TOKEN_FIGURES = {
    "ttft": TokenFigure("first_token_ms", Why.NOT_STREAMED),
    "token_gap": TokenFigure("token_gap_ms", Why.NO_TOKEN_GAP),
    "longest_token_gap": TokenFigure("longest_token_gap_ms", Why.NO_TOKEN_GAP),
    "tokens_per_s": TokenFigure("tokens_per_s", Why.NO_TOKEN_COUNT, is_rate=True),
}


@dataclass(frozen=True)
class TokenPercentiles:
    p5: float
    p50: float
    p95: float
    p99: float


@dataclass(frozen=True)
class ExchangeSummary:
    """A figure is None where there was nothing to measure."""

    statuses: dict[str, int]
    output_tokens: int | None = None
    ttft_ms: TokenPercentiles | None = None
    token_gap_ms: TokenPercentiles | None = None
    longest_token_gap_ms: TokenPercentiles | None = None
    tokens_per_s: TokenPercentiles | None = None


@dataclass(frozen=True)
class TokenValues:
    """One token figure for each request. A request is in at most one of the masks."""

    values: Floats
    """A request in `last` has the deadline here, or zero for a rate."""
    finished: Mask
    failed: Mask
    last: Mask
    """The requests that ended before the figure could be measured. They rank last."""

    def samples(self, which: Mask, values: Floats) -> Samples:
        return Samples(*(values[which & mask] for mask in (self.finished, self.failed, self.last)))


def summarise_replies(requests: Selection, timed: Selection) -> ExchangeSummary | None:
    """Counts are of `requests`, and timings of `timed`. None if there is neither."""
    status, tokens = _known(requests, "status"), _known(requests, "output_tokens")
    if not (len(status) or len(tokens)):
        return None
    codes, counts = np.unique(status, return_counts=True)
    statuses = {str(int(code)): int(count) for code, count in zip(codes, counts, strict=True)}
    figures = (_percentiles(timed, name) for name in TOKEN_FIGURES)
    return ExchangeSummary(statuses, int(tokens.sum()) if len(tokens) else None, *figures)


def status_count(requests: Selection, pattern: str) -> Measure:
    """`pattern` is like `429` or `5xx`. A request that the harness failed might have had any."""
    status = requests.ledger.column("status")
    if not requests.count(~np.isnan(status)):
        raise Unmeasured(Why.NO_STATUS)
    seen = requests.count(has_status(status, pattern))
    unknown = requests.count(requests.ledger.unreported & np.isnan(status))
    return Measure(seen, seen, seen + unknown, requests.count())


def token_values(ledger: Ledger, name: str) -> TokenValues:
    figure = TOKEN_FIGURES[name]
    values = ledger.column(figure.column)
    has = ~np.isnan(values)
    finished, failed = has & ledger.answered, has & ~ledger.answered
    if name == "ttft":
        # An answer that was not streamed had its first token when it ended. A refusal has none.
        whole = ~has & ledger.answered & np.isnan(ledger.column("output_tokens"))
        refused = ~has & ledger.ended_in([Outcome.BLOCKED])
        values = np.where(has, values, ledger.latency_ms)
        finished, failed = finished | (whole & ~refused), failed | refused
        last = ~finished & ~failed & (ledger.answered | ledger.failed)
    else:
        failed, last = failed & ~ledger.timed_out, ledger.timed_out
    worst = 0.0 if figure.is_rate else ledger.outline.timeout_s * 1000
    return TokenValues(np.where(last, worst, values), finished, failed, last)


def without_lag(ledger: Ledger, name: str, values: Floats) -> Floats:
    """The figure as it would be if each request had been sent on time."""
    if name == "ttft":
        return np.maximum(values - ledger.own_delay_ms, 0.0)
    if TOKEN_FIGURES[name].is_rate:
        net_ms = np.maximum(ledger.net_latency_ms, 0.001)
        return values * ledger.latency_ms / net_ms
    return values


def token_percentile(requests: Selection, name: str, percent: float) -> Measure:
    ledger, figure = requests.ledger, TOKEN_FIGURES[name]
    found = token_values(ledger, name)
    # If there are answers and none has the figure, it is not measured, even if others timed out.
    if requests.count(ledger.answered) and not _is_measured(requests, name):
        raise Unmeasured(figure.missing)
    unknown = ledger.unreported & ~found.finished
    sign, fair = -1 if figure.is_rate else 1, requests.mask & ~unknown
    measure = measure_of(
        # With a rate negated, lower is better for every figure.
        100 - percent if figure.is_rate else percent,
        found.samples(requests.mask, sign * found.values),
        at_best=found.samples(fair, sign * without_lag(ledger, name, found.values)),
        at_worst=found.samples(fair, sign * found.values),
        unknown=requests.count(unknown),
        missing=Note(figure.missing),
        floor=-_BEST_RATE if figure.is_rate else 0.0,
    )
    if figure.is_rate:
        seen, low, high = (max(0.0, -v) for v in (measure.observed, measure.high, measure.low))
        return replace(measure, observed=seen, low=low, high=high, at_least=False)
    if name == "ttft" and measure.at_least:
        return replace(measure, note=Note(Why.ON_NO_TOKEN))
    return measure


def _is_measured(requests: Selection, name: str) -> bool:
    columns = [TOKEN_FIGURES[name].column, *(["output_tokens"] if name == "ttft" else [])]
    return any(len(_known(requests, column)) for column in columns)


def _percentiles(requests: Selection, name: str) -> TokenPercentiles | None:
    if not _is_measured(requests, name):
        return None
    found, sign = token_values(requests.ledger, name), -1 if TOKEN_FIGURES[name].is_rate else 1
    percents = [percent if sign > 0 else 100 - percent for percent in (5, 50, 95, 99)]
    shown = found.samples(requests.mask, sign * found.values).shown(percents)
    return TokenPercentiles(*map(abs, shown)) if shown else None


def _known(requests: Selection, column: str) -> Floats:
    values = requests.ledger.column(column)
    return values[requests.mask & ~np.isnan(values)]
