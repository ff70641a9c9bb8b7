"""What the rows cannot show. A doubt rules out "not worse"; a warning does not."""

import math
import signal
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from stagestorm.judge.expectations import Judged
from stagestorm.judge.metrics import SHARE
from stagestorm.outcomes import Verdict
from stagestorm.search.compare.digest import Digest, Key
from stagestorm.search.compare.metrics import METRICS
from stagestorm.search.compare.noise import ENOUGH_RUNS
from stagestorm.search.compare.rows import Row
from stagestorm.search.compare.rulings import Runs, checks_answers, weigh_alike
from stagestorm.search.compare.windows import window_names
from stagestorm.units import count_of, format_number, format_s, format_share

_MAX_TROUBLE = 0.02
_MIN_REQUESTS = 60
# A stage or a dependency used less often than this on one side may have missed the other by chance.
_MIN_STAGE_RUNS = 20
_MAX_NAMED = 8
_SAME_LENGTH = 0.1


def failures(a: Runs, b: Runs, tolerance: float) -> list[str]:
    """What makes B worse whatever the rows say."""
    broken = _newly_broken(a, b, tolerance)
    return [*_aborts(a, b), *(sentence for sentence, is_sure in broken if is_sure)]


def _aborts(a: Runs, b: Runs) -> list[str]:
    if any(run.manifest.aborted for run in a):
        return []
    return [
        f"B's {run.folder} was aborted, and no run of A was. {run.manifest.aborted}"
        for run in b
        if run.manifest.aborted and not run.abort_is_excused
    ]


def _newly_broken(a: Runs, b: Runs, tolerance: float) -> Iterator[tuple[str, bool]]:
    """Expectations reach what no row does: tags, token gaps and the plan's own metrics."""
    failed = [one for run in b for one in run.expectations if one.verdict is Verdict.FAIL]
    for name in dict.fromkeys(map(_identity, failed)):
        broken = [one for one in failed if _identity(one) == name]
        first = broken[0]
        if not all(_held_in(run, first) for run in a) or 2 * len(broken) <= len(b):
            continue
        held = [one for run in a for one in run.expectations if _identity(one) == name]
        before = fmean(one.observed or 0 for one in held) if held else 0.0
        now = fmean(one.observed or 0 for one in broken)
        # A fall from 100% to 91% is within a tenth of the share, and must still count.
        # A plan's own metric may be a share too.
        is_own = first.text in a[0].manifest.custom_values
        is_share = (first.unit == SHARE.name or is_own) and 0 <= before <= 1
        scale = min(before, 1 - before) if is_share else abs(before)
        if not held or abs(now - before) > tolerance * scale:
            in_a = f" ({listed(one.shown for one in held)})" if held else ""
            yield (
                f"{first.text} held in every run of A{in_a}, and is "
                f"broken in {len(broken)} of {count_of(len(b), 'run')} of B "
                f"({listed(one.shown for one in broken)}).",
                len(broken) >= len(b) and min(len(a), len(b)) >= ENOUGH_RUNS,
            )


def _identity(judged: Judged) -> object:
    """The text of an implied expectation may vary with what the run met."""
    return (judged.rule, judged.window) if judged.rule else judged.text


def _held_in(run: Digest, expectation: Judged) -> bool:
    """Some implied ones are listed only where something went wrong, such as a backlog."""
    same = [one for one in run.expectations if _identity(one) == _identity(expectation)]
    if same or not expectation.implied:
        return bool(same) and all(one.verdict is Verdict.PASS for one in same)
    return not any(one.implied and one.verdict is Verdict.FAIL for one in run.expectations)


def doubts(a: Runs, b: Runs, tolerance: float) -> Iterator[str]:
    for side, runs in (("A", a), ("B", b)):
        for run in runs:
            if why := next(_unsound(run), None):
                yield f"{side}'s {run.folder}: {why}"
        counts = [reading.count for run in runs if (reading := run.net.get(Key("error_rate")))]
        if sum(counts) < _MIN_REQUESTS:
            yield (
                f"{side} has {count_of(sum(counts), 'request')} to judge by: too few to see "
                f"anything. It takes at least {_MIN_REQUESTS}."
            )
    yield from _mismatches(a, b, tolerance)
    yield from (sentence for sentence, is_sure in _newly_broken(a, b, tolerance) if not is_sure)
    if undecided := [
        text
        for text in _ended(b, Verdict.INCONCLUSIVE)
        if text not in _ended(a, Verdict.INCONCLUSIVE)
    ]:
        yield f"Expectations that are inconclusive in B and not in A: {listed(undecided)}."


def _mismatches(a: Runs, b: Runs, tolerance: float) -> Iterator[str]:
    """Ways in which the runs are not of one experiment."""
    runs = [*a, *b]
    if len({run.manifest.plan.closed_loop for run in runs}) > 1:
        yield "Only some of the runs are of a closed loop, which eases off when the target is slow."
    if not weigh_alike(runs):
        yield (
            "Only some of the runs were on a warm fleet, as pytest's and a search's are. "
            "Its actors weigh less, so peak memory is not compared."
        )
    windows = dict.fromkeys(name for run in runs for name in window_names(run.manifest.plan))
    for window in windows:
        has = [sum(window in run.offered for run in side) for side in (a, b)]
        if sum(has) < len(runs):
            where = "only in A" if not has[1] else "only in B" if not has[0] else "not in every run"
            yield f"Window {window} is {where}, so it and the whole run are not compared."
        else:
            yield from _unlike(a, b, window, tolerance)
    untimed = [str(run.folder) for run in runs if run.may_hide_a_stream]
    if untimed and any(run.streamed for run in runs):
        yield (
            "Time to first token is not compared, as an earlier release recorded none for: "
            f"{listed(untimed)}. Make those runs again."
        )
    if gone := _stages_only_in(a, b):
        yield f"Stages that ran only in A: {listed(gone)}. B may be leaving out work."
    if gone := _called_only_by(a, b):
        yield (
            f"Dependencies that only A called: {listed(gone)}. B may be leaving out work, or "
            "calling them past the proxy."
        )


def warnings(a: Runs, b: Runs, rows: Sequence[Row]) -> Iterator[str]:
    if min(len(a), len(b)) < ENOUGH_RUNS:
        yield (
            f"With fewer than {ENOUGH_RUNS} runs a side, noise between runs is unknown, "
            "and the intervals may be too narrow."
        )
    if new := _stages_only_in(b, a):
        yield f"Stages that ran only in B: {listed(new)}. They count in the requests' latency."
    if new := _called_only_by(b, a, fewest=1):
        yield f"Dependencies that only B called: {listed(new)}."
    if failed := _ended(b, Verdict.FAIL):
        new = [text for text in failed if text not in _ended(a, Verdict.FAIL)]
        who = "B and not in A" if new else "both A and B"
        yield f"Expectations that are broken in {who}: {listed(new or failed)}."
    if undecided := _ended(a, Verdict.INCONCLUSIVE):
        yield f"Expectations that are inconclusive in A: {listed(undecided)}."
    if never := set.intersection(*(run.never_recovered for run in (*a, *b))):
        yield f"Neither side recovered after: {listed(sorted(never))}."
    if not checks_answers([*a, *b]):
        yield "No answer was checked, so wrong ones would not show."
    compared = {row.key for row in rows}
    windows = [w for w in window_names(a[0].manifest.plan) if all(w in r.offered for r in (*a, *b))]
    if thin := [window for window in windows if Key("p50", window) not in compared]:
        yield f"Too few answers to compare latency in: {listed(thin)}."
    faults = [fault.name for fault in a[0].manifest.plan.faults if fault.name in windows]
    if unseen := [fault for fault in faults if Key("recovery", fault) not in compared]:
        yield f"Recovery could not be compared after: {listed(unseen)}."


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = len(every) - _MAX_NAMED
    return ", ".join(every[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _unsound(run: Digest) -> Iterator[str]:
    manifest = run.manifest
    if manifest.signal:
        yield f"It was interrupted by {signal.Signals(manifest.signal).name}."
    reasons = (manifest.cut_short, manifest.aborted, *manifest.unsteady, *run.doubts)
    yield from (str(reason) for reason in reasons if reason)
    for window in (None, *window_names(manifest.plan)):
        if (share := run.trouble[window]) > _MAX_TROUBLE:
            yield (
                f"The harness did not send, or itself lost, {format_share(share)} of the requests"
                f"{f' in {window}' if window else ''}."
            )


def _unlike(a: Runs, b: Runs, window: str, tolerance: float) -> Iterator[str]:
    """Ways in which B had the easier time, or was watched less, in a window that both have."""
    counts, spans_s = ([sum(r.offered[window][i] for r in side) for side in (a, b)] for i in (0, 1))
    rate_a, rate_b = (count / span_s for count, span_s in zip(counts, spans_s, strict=True))
    chance = 4 * math.sqrt(rate_a / spans_s[0] + rate_b / spans_s[1])
    is_open = not any(run.manifest.plan.closed_loop for run in (*a, *b))
    if is_open and rate_a - rate_b > max(tolerance * rate_a, chance):
        yield (
            f"In {window}, B was offered {format_number(rate_b)}/s and A "
            f"{format_number(rate_a)}/s, so B had the easier time."
        )
    long_a_s, long_b_s = spans_s[0] / len(a), spans_s[1] / len(b)
    if long_b_s < (1 - max(tolerance, _SAME_LENGTH)) * long_a_s:
        yield (
            f"{window} lasted {format_s(long_b_s)} in B and {format_s(long_a_s)} in A, "
            "so B had the easier time."
        )
    for metric in ("recovery", "peak_memory", "p50"):
        key, fewest = Key(metric, window), METRICS[metric].fewest
        in_a, in_b = ([run.net[key].count for run in side if key in run.net] for side in (a, b))
        if len(in_a) == len(a) and fmean(in_a) >= 4 * fewest and (not in_b or fmean(in_b) < fewest):
            yield f"In {window}, {metric} could be measured in A and not in B."


def _stages_only_in(one: Runs, other: Runs) -> list[str]:
    elsewhere = {key.stage for run in other for key in run.seen}
    counts: dict[str, int] = {}
    for run in one:
        for (metric, window, stage, _), reading in run.seen.items():
            if stage and stage not in elsewhere and (metric, window) == ("error_rate", None):
                counts[stage] = counts.get(stage, 0) + reading.count
    return [stage for stage, count in counts.items() if count >= _MIN_STAGE_RUNS]


def _called_only_by(one: Runs, other: Runs, fewest: int = _MIN_STAGE_RUNS) -> list[str]:
    elsewhere = _calls(other)
    return [name for name, count in _calls(one).items() if count >= fewest and not elsewhere[name]]


def _calls(runs: Runs) -> Counter[str]:
    calls = Counter[str]()
    for key, reading in (entry for run in runs for entry in run.seen.items()):
        if key.dependency and key.window is None:
            calls[key.dependency] += round(reading.value * reading.count)
    return calls


def _ended(runs: Runs, verdict: Verdict) -> list[str]:
    judged = (one for run in runs for one in run.expectations)
    return list(dict.fromkeys(one.text for one in judged if one.verdict is verdict))
