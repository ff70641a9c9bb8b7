"""Compares each metric of each window and stage, and says whether it is worse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from statistics import fmean, median

import numpy as np

from stagestorm.judge.metrics import MS, SHARE
from stagestorm.search.compare.digest import Digest, Key
from stagestorm.search.compare.metrics import FIRST_TOKEN, METRICS
from stagestorm.search.compare.noise import ENOUGH_RUNS, Noise, noise_of
from stagestorm.search.compare.readings import MIN_MS, Reading

HEADLINE = Key("p50")

# The chance of a false alarm is shared out among the rows, and these sum to 4%. Whole-run P50 is
# the steadiest sign of a general slowdown, so an equal share would waste most of the power.
_HEADLINE_ALPHA, _WHOLE_RUN_ALPHA, _OTHERS_ALPHA = 0.02, 0.01, 0.01
# A change of several tolerances that would be significant alone, though not among all the rows.
_SUSPECT_TOLERANCES, _SUSPECT_ALPHA = 3, 0.002
# "Not worse" must rule out a general slowdown of two tolerances, and of at least this much.
_RULED_OUT, _RULED_OUT_ALPHA, _RULED_OUT_ALPHA_OF_FEW = 0.2, 0.05, 0.2
# Where the noise between runs cannot be seen, a time is taken to have at least this much.
_ASSUMED_NOISE = 0.02
_UNSTEADY = 0.05
_NEW_TIMES = 5
# For whole-run P50s to be unsure: the stages', shared out among them, and the first token's.
_STAGES_ALPHA, _FIRST_TOKEN_ALPHA = 0.06, 0.005


class Status(StrEnum):
    """The worst first."""

    WORSE = "worse"
    UNSURE = "unsure"
    BETTER = "better"
    SAME = "same"


@dataclass(frozen=True)
class Row:
    key: Key
    status: Status
    a: float
    b: float
    low: float
    high: float
    """With `low`, the interval of B - A."""
    a_at_least: bool = False
    b_at_least: bool = False
    note: str = ""


@dataclass(frozen=True)
class _Pair:
    key: Key
    sides: list[list[Reading]]
    means: list[float]
    """On the scale on which they are compared."""
    noise: Noise

    @cached_property
    def is_thin(self) -> bool:
        """Only its runs together have the requests that it takes, so it has no sound interval."""
        fewest = METRICS[self.key.metric].fewest
        return any(fmean(reading.count for reading in side) < fewest for side in self.sides)

    @cached_property
    def can_matter(self) -> bool:
        """A row that cannot raise an alarm takes no share of the chance of one."""
        values = [reading.value for side in self.sides for reading in side]
        varies = min(values) < max(values)
        return varies and max(values) > METRICS[self.key.metric].floor and not self.is_thin

    @property
    def gap(self) -> float:
        """How much worse the best run of B is than the worst of A."""
        sign = METRICS[self.key.metric].worse_is
        a, b = ([reading.value * sign for reading in side] for side in self.sides)
        return min(b) - max(a)

    @property
    def has_new_tail(self) -> bool:
        """A few very slow requests put a gap beside the percentile, which then passes for noise."""
        ceiling = max(reading.ceiling for reading in self.sides[0])
        beyond = median(reading.value for reading in self.sides[1]) - ceiling
        return beyond > max(ceiling, METRICS[self.key.metric].glaring)


@dataclass(frozen=True)
class _Test:
    """What a row is held to."""

    noise: Noise
    usual: float
    """The variance between runs that it would have if it scattered no more than the medians."""
    alpha: float
    unsure_alpha: float | None
    """For a row that is watched closely: at this level, a change beyond the tolerance is unsure."""
    leads: bool


def compare_rows(a: Sequence[Digest], b: Sequence[Digest], tolerance: float) -> list[Row]:
    """The figures are a verdict's, unless the harness's doing changes the answer."""
    runs = [*a, *b]
    seen = _rows(_pairs([[run.seen for run in side] for side in (a, b)], runs), tolerance)
    net = _rows(_pairs([_net(side, runs) for side in (a, b)], runs), tolerance)
    rows = []
    for key, row in net.items():
        if key in seen and seen[key].status is row.status:
            rows.append(seen[key])
            continue
        how = (
            "runs that were cut off rank highest" if key.stage else "without the harness's trouble"
        )
        if key.metric in FIRST_TOKEN:
            how = f"with errors ranked by their latency, {how}"
        if key.metric == "goodput" and not _closed([*a, *b]):
            how = f"at equal load, {how}"
        rows.append(replace(row, note="; ".join(filter(None, [row.note, how]))))
    return rows


def _closed(runs: Sequence[Digest]) -> bool:
    return any(run.manifest.plan.closed_loop for run in runs)


def _net(side: Sequence[Digest], runs: Sequence[Digest]) -> list[dict[Key, Reading]]:
    """With goodput as if every run had been offered the same: a seed may send more or fewer."""
    found = [dict(run.net) for run in side]
    for run, readings in zip(side, found, strict=True):
        for window, (_, seconds) in () if _closed(runs) else run.offered.items():
            if own := readings.get(key := Key("goodput", window)):
                offers = [other.offered[window] for other in runs if window in other.offered]
                by = fmean(count / span_s for count, span_s in offers) * seconds / own.count
                readings[key] = replace(
                    own,
                    value=own.value * by,
                    least_variance=own.least_variance * by**2,
                    slope=own.slope * by,
                )
    return found


def _pairs(readings: list[list[dict[Key, Reading]]], runs: Sequence[Digest]) -> list[_Pair]:
    pairs = []
    timed = any(run.streamed for run in runs) and not any(run.may_hide_a_stream for run in runs)
    for key in dict.fromkeys(key for side in readings for run in side for key in run):
        if key.metric in FIRST_TOKEN and not timed:
            continue
        metric = METRICS[key.metric]
        sides = [[found for run in side if (found := _reading(run, key))] for side in readings]
        if not all(side and sum(r.count for r in side) >= metric.fewest for side in sides):
            continue
        values = [np.array([reading.value for reading in side]) for side in sides]
        if metric.by_ratio:
            values = [np.log(np.maximum(side, MIN_MS)) for side in values]
        pairs.append(_Pair(key, sides, [float(v.mean()) for v in values], noise_of(sides, values)))
    return pairs


def _reading(run: dict[Key, Reading], key: Key) -> Reading | None:
    """No call was seen to a dependency that only other runs have."""
    if key.dependency and key not in run and (requests := run.get(Key("error_rate", key.window))):
        return Reading(0.0, requests.count)
    return run.get(key)


def _rows(pairs: list[_Pair], tolerance: float) -> dict[Key, Row]:
    # A few runs may agree by luck on one row, so no time is held steadier than the medians are.
    medians = [p for p in pairs if p.key.metric == "p50" and not p.key.stage and p.can_matter]
    usual = median([p.noise.between for p in medians if p.noise.independent < _UNSTEADY**2] or [0])
    lead = _lead(pairs)
    live = [pair.key for pair in pairs if pair.can_matter and pair.key != lead]
    whole = sum(key.window is None for key in live)
    watched = _watched([key for key in live if key.window is None])
    rows = {}
    for pair in pairs:
        if pair.is_thin and not pair.has_new_tail:
            continue
        alpha = _OTHERS_ALPHA / max(1, len(live) - whole)
        if pair.key.window is None:
            alpha = _WHOLE_RUN_ALPHA / max(1, whole)
        noise, least, leads = pair.noise, 0.0, pair.key == lead
        if METRICS[pair.key.metric].unit is MS:
            assumed = _ASSUMED_NOISE**2 * (min(noise.runs) < ENOUGH_RUNS)
            noise = replace(noise, within=noise.within + assumed, between=max(noise.between, usual))
            least = usual
        test = _Test(
            noise, least, _HEADLINE_ALPHA if leads else alpha, watched.get(pair.key), leads
        )
        rows[pair.key] = _row(pair, test, tolerance)
    return rows


def _watched(whole: Sequence[Key]) -> dict[Key, float]:
    """The whole run's rows that are watched closely, each with its `unsure_alpha`."""
    stages = [key for key in whole if key.stage and key.metric == "p50"]
    shared = {key: _STAGES_ALPHA / len(stages) for key in stages}
    return {**shared, Key("ttft_p50"): _FIRST_TOKEN_ALPHA}


def _lead(pairs: list[_Pair]) -> Key:
    """The row that stands for latency as a whole.

    A median that falls between two kinds of request, such as those in a fault and those outside
    it, jumps from one to the other. Then a far steadier row of many requests takes its place.
    """
    of_requests = {pair.key: pair for pair in pairs if not (pair.key.stage or pair.is_thin)}
    if not (whole := of_requests.get(HEADLINE)) or whole.noise.independent < _UNSTEADY**2:
        return HEADLINE
    for key in (*(key for key in of_requests if key.metric == "p50"), Key("p95")):
        if (pair := of_requests.get(key)) and pair.noise.independent < whole.noise.independent / 4:
            first = pair.sides[0][0]
            if 4 * first.count >= whole.sides[0][0].count and not first.at_least:
                return key
    return HEADLINE


def _row(pair: _Pair, test: _Test, tolerance: float) -> Row:
    metric, noise = METRICS[pair.key.metric], test.noise
    reach = noise.reach(test.alpha)
    shift = pair.means[1] - pair.means[0]
    a, b = map(math.exp, pair.means) if metric.by_ratio else pair.means
    low, high = shift - reach, shift + reach
    if metric.by_ratio:
        low, high = a * math.expm1(low), a * math.expm1(min(high, 50.0))
    a_at_least, b_at_least = (any(r.at_least for r in side) for side in pair.sides)
    harm = (b - a) * metric.worse_is
    allowed = max(tolerance * a, metric.floor)
    # Rounding must not make a change out of two values that are the same.
    allowed += 1e-9 * a
    status, note = Status.SAME, ""
    if abs(harm) > allowed and abs(shift) > reach and not pair.is_thin:
        status = Status.WORSE if harm > 0 else Status.SAME if b_at_least else Status.BETTER
    elif harm > allowed and _is_suspect(pair, test, harm, allowed, min(a, b)):
        status, note = Status.UNSURE, "beyond the tolerance, but it may be chance"
    elif harm > allowed:
        note = "within the noise"
    elif test.leads:
        unseen = max(_RULED_OUT, 2 * allowed / a)
        risk = _RULED_OUT_ALPHA if min(noise.runs) >= ENOUGH_RUNS else _RULED_OUT_ALPHA_OF_FEW
        if shift + noise.reach(risk) > math.log1p(unseen):
            status, note = Status.UNSURE, f"too noisy to rule out +{unseen:.0%}: add runs"
    return Row(pair.key, status, a, b, max(low, -a), high, a_at_least, b_at_least, note)


def _is_suspect(pair: _Pair, test: _Test, harm: float, allowed: float, lesser: float) -> bool:
    """Whether a change beyond the tolerance, though not proven, is too telling to pass."""
    metric, noise = METRICS[pair.key.metric], test.noise
    evidence = (pair.means[1] - pair.means[0]) * metric.worse_is
    if test.leads or pair.has_new_tail:
        return True
    if test.unsure_alpha and evidence > noise.reach(test.unsure_alpha):
        return True
    glares = harm > max(lesser, metric.glaring)
    if metric.unit is SHARE and harm > _NEW_TIMES * lesser:
        # What A hardly does at all may be all in one run of B, which a mean waters down.
        glares = harm * noise.runs[1] > metric.glaring
    if glares and evidence > noise.naive_reach(_SUSPECT_ALPHA):
        return True
    if harm <= _SUSPECT_TOLERANCES * allowed:
        return False
    # What makes a system worse often makes it unsteady too, and that must not excuse it.
    steady = replace(noise, between=test.usual)
    return evidence > noise.reach(_SUSPECT_ALPHA) or (
        pair.gap > allowed and evidence > steady.reach(test.alpha)
    )
