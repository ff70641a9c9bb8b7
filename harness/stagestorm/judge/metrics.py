"""The metrics that an expectation can name. To add one, add a line to `_METRICS`."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from stagestorm import units
from stagestorm.errors import nearest, suggest
from stagestorm.judge.breakers import close_time, open_time
from stagestorm.judge.calls import amplification, call_statuses
from stagestorm.judge.exchanges import TOKEN_FIGURES, status_count, token_percentile
from stagestorm.judge.grammar import OF_FALLBACKS, Clause, Observable
from stagestorm.judge.latency import request_percentile, stage_percentile
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.memory import memory_growth, peak_memory
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.recovery import recoveries
from stagestorm.judge.routing import fallback_rate, route_accuracy
from stagestorm.outcomes import ANSWERED, FAILED, GOOD, Outcome
from stagestorm.record.manifest import Window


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


@dataclass(frozen=True)
class Metric:
    unit: Unit
    measure: Callable[[Selection, Clause], Measure | Unmeasured]
    qualifiers: tuple[str, ...] = ("tag",)
    tail: float | None = None
    """For a percentile, the share of requests beyond it."""
    after_fault: bool = False
    """It means something only as `METRIC … after FAULT`."""
    relation: Literal["during", "after"] | None = None
    """It is a time from the start or the end of a window, so it needs one."""
    weighs_spoiled: bool = False
    """Its bounds allow for the requests that a part of the harness spoiled by being down."""


def count(requests: Selection, outcomes: Sequence[Outcome]) -> Measure:
    """A request that the harness failed might have ended in any outcome."""
    ledger = requests.ledger
    hit = ledger.ended_in(outcomes)
    observed = requests.count(hit)
    if list(outcomes) == [Outcome.UNSENT]:
        return Measure(observed, observed, observed, requests.count())
    unknown = ledger.harness_failed
    if (Outcome.WRONG in outcomes) != any(outcome in outcomes for outcome in GOOD):
        unknown = unknown | ledger.ungraded
    certain = requests.count(hit & ~unknown)
    measure = Measure(observed, certain, certain + requests.count(unknown), requests.count())
    # A closed loop has no rows for what it would have sent.
    if ledger.outline.closed_loop and requests.scope.end_s > ledger.load_stopped_s:
        return replace(measure, high=math.inf, doubt=Note(Why.STOPPED_EARLY))
    return measure


def number_of(*outcomes: Outcome) -> Metric:
    return Metric(COUNT, lambda requests, _: count(requests, outcomes), weighs_spoiled=True)


def share_of(*outcomes: Outcome) -> Metric:
    return Metric(
        SHARE,
        lambda requests, _: count(requests, outcomes).divided_by(requests.count()),
        weighs_spoiled=True,
    )


def per_second(requests: Selection, outcomes: Sequence[Outcome]) -> Measure:
    """Over the time in which there was load. What a run that stopped early left out is in doubt."""
    counted, serving_s = count(requests, outcomes), requests.serving_s
    loaded_s = serving_s - max(0.0, requests.scope.end_s - requests.ledger.load_stopped_s)
    observed = counted.observed / loaded_s if loaded_s > 0 else 0.0
    return replace(counted.divided_by(serving_s), observed=observed)


def _per_second(*outcomes: Outcome) -> Metric:
    return Metric(PER_SECOND, lambda requests, _: per_second(requests, outcomes))


def _percentile(percent: float) -> Metric:
    def measure(requests: Selection, clause: Clause) -> Measure | Unmeasured:
        if stage := clause.qualifiers.get("stage"):
            return stage_percentile(requests, percent, stage)
        return request_percentile(requests, percent)

    return Metric(
        MS,
        measure,
        ("stage", "tag"),
        tail=round(1 - percent / 100, 12) or None,
        weighs_spoiled=True,
    )


def _status(pattern: str, as_share: bool) -> Metric:
    def measure(requests: Selection, clause: Clause) -> Measure | Unmeasured:
        dependency, ledger = clause.qualifiers.get("dependency"), requests.ledger
        is_server = ledger.outline.remote or not np.isnan(ledger.column("status")).all()
        if dependency or (ledger.outline.counted and not is_server):
            return call_statuses(requests, dependency, pattern, as_share)
        counted = status_count(requests, pattern)
        if as_share and isinstance(counted, Measure):
            return counted.divided_by(requests.count())
        return counted

    return Metric(SHARE if as_share else COUNT, measure, ("tag", "dependency"))


def _tokens(figure: str, percent: float) -> Metric:
    return Metric(
        PER_SECOND if TOKEN_FIGURES[figure].is_rate else MS,
        lambda requests, _: token_percentile(requests, figure, percent),
        tail=round(min(percent, 100 - percent) / 100, 12) or None,
    )


def _breaker(
    relation: Literal["during", "after"],
    time_of: Callable[[Ledger, Window, str | None], Measure | Unmeasured],
) -> Metric:
    def measure(requests: Selection, clause: Clause) -> Measure | Unmeasured:
        assert clause.window
        window = requests.ledger.outline.window(clause.window)
        return time_of(requests.ledger, window, clause.qualifiers.get("stage"))

    return Metric(SECONDS, measure, ("stage",), relation=relation)


def _amplification(requests: Selection, clause: Clause) -> Measure | Unmeasured:
    return amplification(requests, clause.qualifiers.get("dependency"))


def _recovery(requests: Selection, clause: Clause) -> Measure | Unmeasured:
    assert clause.window
    ledger = requests.ledger
    best = recoveries(ledger, requests.scope.cases, trouble_is="well")[clause.window]
    worst = recoveries(ledger, requests.scope.cases, trouble_is="off")[clause.window]
    if worst.obstacle:
        return Unmeasured(worst.obstacle)
    if best.excuse:
        return Unmeasured(best.excuse)
    if worst.recovered:
        return Measure(worst.at_least_s, min(best.at_least_s, worst.at_least_s), worst.at_least_s)
    watched = Note(Why.NOT_RECOVERED, watched_s=worst.watched_s)
    # Never recovering is not the same as recovering at the last moment watched.
    low = best.at_least_s if best.recovered else math.nextafter(best.at_least_s, math.inf)
    measure = Measure(worst.at_least_s, low, math.inf, at_least=True, note=watched)
    return (
        measure
        if best.recovered
        else replace(measure, doubt=Note(Why.RECOVERY_TOO_SOON, **watched.values))
    )


def _custom(requests: Selection, clause: Clause) -> Measure | Unmeasured:
    saved = requests.ledger.recording.manifest.custom_values.get(clause.text)
    if saved is None or saved.observed is None or saved.low is None or saved.high is None:
        return Unmeasured(
            Note(Why.METRIC_CRASHED, error=saved.error)
            if saved and saved.error
            else Note(Why.NOT_COMPUTED)
        )
    return Measure(saved.observed, saved.low, saved.high)


QPS = _per_second(*ANSWERED)
RECOVERY = Metric(SECONDS, _recovery, after_fault=True)
_METRICS: dict[str, Metric] = {
    **{f"p{percent}": _percentile(percent) for percent in (50, 95, 99)},
    "max": _percentile(100),
    **{str(outcome): number_of(outcome) for outcome in Outcome},
    **{f"{outcome}_rate": share_of(outcome) for outcome in Outcome},
    "error_rate": share_of(*FAILED),
    "goodput": _per_second(*GOOD),
    "qps": QPS,
    "peak_memory": Metric(BYTES, lambda requests, _: peak_memory(requests), qualifiers=()),
    "memory_growth": Metric(BYTES, lambda requests, _: memory_growth(requests), qualifiers=()),
    "amplification": Metric(FACTOR, _amplification, ("dependency",)),
    "fallback_rate": Metric(SHARE, lambda requests, _: fallback_rate(requests)),
    "route_accuracy": Metric(SHARE, lambda requests, _: route_accuracy(requests)),
    "breaker_open_time": _breaker("during", open_time),
    "breaker_close_time": _breaker("after", close_time),
    "recovery": RECOVERY,
}
STATUS = re.compile(r"status_([1-5](?:\d\d|xx))(_rate)?")
_TOKENS = re.compile(rf"({'|'.join(TOKEN_FIGURES)})_(?:p(\d\d?(?:\.\d+)?)|(min|max))")
# These stand for their families when a name is misspelt.
_EXAMPLES = (
    *("status_429", "status_5xx", "status_5xx_rate", "ttft_p95", "token_gap_p95"),
    *("longest_token_gap_p95", "tokens_per_s_p5"),
)
# The name that is nearest in spelling counts only some failures, or something else.
_MEANT = {
    **dict.fromkeys(
        ("error", "failed", "failures", "failure_rate"),
        "Did you mean 'error_rate', as in 'error_rate == 0%'? It counts timeouts too.",
    ),
    **dict.fromkeys(
        ("success", "success_rate", "availability"),
        "Did you mean 'goodput', as in 'goodput > 99%'?",
    ),
}


def built_in(name: str) -> Metric | None:
    if match := re.fullmatch(r"p(\d\d(\.\d+)?)", name.lower()):
        return _percentile(float(match[1]))
    if match := STATUS.fullmatch(name.lower()):
        return _status(match[1], as_share=bool(match[2]))
    if match := _TOKENS.fullmatch(name.lower()):
        return _tokens(match[1], float(match[2] or {"min": 0, "max": 100}[match[3]]))
    return _METRICS.get(name.lower())


def needs_of(name: str) -> Observable | None:
    """What a target must show for this metric to be measured."""
    return Observable.TOKENS if _TOKENS.fullmatch(name.lower()) else _NEEDS.get(name.lower())


_NEEDS = {
    **dict.fromkeys(("peak_memory", "memory_growth"), Observable.MEMORY),
    **dict.fromkeys(("breaker_open_time", "breaker_close_time"), Observable.BREAKERS),
    **dict.fromkeys(OF_FALLBACKS, Observable.FALLBACKS),
    **dict.fromkeys(("blocked", "blocked_rate"), Observable.BLOCKS),
}


def metric_of(clause: Clause, custom: Collection[str]) -> Metric:
    """A plan's own metric comes first, so that a new built-in one never changes its meaning."""
    if clause.metric in custom:
        return Metric(NUMBER, _custom)
    if clause.metric.lower() == "goodput" and clause.value.endswith("%"):
        return share_of(*GOOD)
    if metric := built_in(clause.metric):
        return metric
    names = [*_METRICS, *_EXAMPLES, *custom]
    hint = _MEANT.get(nearest(clause.metric, [*names, *_MEANT]) or "") or suggest(
        clause.metric, names
    )
    raise ValueError(f"unknown metric '{clause.metric}'. {hint}")
