"""Where statistics alone would give the wrong answer for a row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stagestorm.search.compare.digest import Digest, Key
from stagestorm.search.compare.metrics import FIRST_TOKEN, METRICS, PERCENTILES
from stagestorm.search.compare.noise import ENOUGH_RUNS
from stagestorm.search.compare.rows import Row, Status
from stagestorm.search.compare.windows import window_names
from stagestorm.units import count_of

Runs = Sequence[Digest]

# With more of a window missing, what is left may be its easy or its hard part.
_MAX_TROUBLE = 0.2
_BY_CHANCE, _NOT_BY_CHANCE = 0.05, 0.001
_UNSETTLED = (Status.WORSE, Status.UNSURE)
# Fewer new answers than this share do not explain a higher percentile.
_MIN_RESCUED = 0.01


def ruled(rows: Sequence[Row], a: Runs, b: Runs) -> list[Row]:
    runs = [*a, *b]
    common = {window for window in runs[0].offered if all(window in r.offered for r in runs)}
    if any(set(window_names(run.manifest.plan)) - common for run in runs):
        common.discard(None)
    found = []
    for row in rows:
        metric, window = row.key.metric, row.key.window
        if metric == "wrong_rate" and row.b and not wrong_answers(a):
            found.append(_newly_wrong(row, a, b))
        elif window in common and (metric != "peak_memory" or weigh_alike(runs)):
            found.append(_ruled(row, a, b))
    by_key = {row.key: row for row in found}
    return [_beside_failures(row, by_key) for row in found]


def wrong_answers(runs: Runs, window: str | None = None) -> int:
    readings = (run.seen.get(Key("wrong_rate", window)) for run in runs)
    return sum(round(reading.value * reading.count) for reading in readings if reading)


def weigh_alike(runs: Runs) -> bool:
    return len({run.manifest.warm for run in runs if Key("peak_memory") in run.net}) < 2


def checks_answers(runs: Runs) -> bool:
    readings = (run.seen.get(Key("checked_rate")) for run in runs)
    return any(reading and reading.value for reading in readings) or wrong_answers(runs) > 0


def _newly_wrong(row: Row, a: Runs, b: Runs) -> Row:
    """One wrong answer proves that B can give them."""
    count = count_of(wrong_answers(b, row.key.window), "wrong answer")
    had = "had none" if checks_answers(a) else "had none, though it checked none"
    return replace(row, status=Status.WORSE, note=f"{count}, and A {had}")


def _ruled(row: Row, a: Runs, b: Runs) -> Row:
    if row.key.metric == "wrong_rate" and row.status is not Status.WORSE and not row.a:
        # A gave wrong answers only elsewhere. Could B's all have fallen to B by chance?
        counts = [wrong_answers([run], row.key.window) for run in b]
        chance = (len(b) / (len(a) + len(b))) ** sum(counts)
        if chance < _BY_CHANCE:
            sure = chance < _NOT_BY_CHANCE and all(counts) and min(len(a), len(b)) >= ENOUGH_RUNS
            note = f"{count_of(sum(counts), 'wrong answer')}, and A had none here"
            return replace(row, status=Status.WORSE if sure else Status.UNSURE, note=note)
    if row.key.metric == "recovery":
        row = _recovery(row, a, b)
    if row.key.metric == "checked_rate" and row.status is Status.WORSE:
        return replace(
            row, status=Status.UNSURE, note="B checks fewer answers, so may hide wrong ones"
        )
    if (name := row.key.dependency) and row.status in (Status.WORSE, Status.BETTER):
        row = _calls(row, name, a, b)
    spoiled = any(run.trouble[row.key.window] > _MAX_TROUBLE for run in (*a, *b))
    if spoiled and row.status in (Status.WORSE, Status.BETTER):
        return replace(row, status=Status.UNSURE, note="the harness failed much of this window")
    overran = row.key.metric != "wrong_rate" and any(run.overran for run in (*a, *b))
    if overran and row.status in (Status.WORSE, Status.BETTER):
        return replace(row, status=Status.UNSURE, note="a fault was on past its planned end")
    return row


def _calls(row: Row, dependency: str, a: Runs, b: Runs) -> Row:
    """A run whose plan does not name a dependency may have called it all the same."""
    for side, runs in (("A", a), ("B", b)):
        if not all(dependency in run.manifest.plan.counted for run in runs):
            return replace(row, status=Status.UNSURE, note=f"{side} did not count calls to it")
    return row


def _recovery(row: Row, a: Runs, b: Runs) -> Row:
    """A target that has not recovered is not one that recovered as the watch ended."""
    unsettled_a, unsettled_b = (
        sum(run.net[row.key].at_least for run in side if row.key in run.net) for side in (a, b)
    )
    never = sum(row.key.window in run.never_recovered for run in b)
    counts = f"{unsettled_b} of {count_of(len(b), 'run')} of B, and {unsettled_a} of A"
    if not unsettled_a and 2 * never > len(b):
        return replace(row, status=Status.WORSE, note=f"it never recovered in {counts}")
    if row.status is not Status.WORSE and unsettled_b * len(a) > unsettled_a * len(b):
        return replace(row, status=Status.UNSURE, note=f"it had not recovered in {counts}")
    return replace(row, note=f"it had not recovered in {counts}") if unsettled_b else row


def _beside_failures(row: Row, rows: Mapping[Key, Row]) -> Row:
    """A failure saves time and calls, and what no longer fails has to end in some other way."""
    metric, window, stage, dependency = row.key
    errors, wrong = (rows.get(Key(name, window)) for name in ("error_rate", "wrong_rate"))
    if not (errors and wrong):
        return row
    if metric in (*PERCENTILES, *FIRST_TOKEN) or dependency:
        if row.status is Status.BETTER and errors.status in _UNSETTLED:
            return replace(row, status=Status.SAME, note="lower, but more requests fail")
        rescued = errors.status is Status.BETTER and errors.a - errors.b > _MIN_RESCUED
        if row.status is Status.WORSE and rescued and not stage:
            return replace(row, status=Status.UNSURE, note="higher, but fewer requests fail")
    if metric in ("degraded_rate", "blocked_rate") and row.status in _UNSETTLED:
        mended = errors.a + wrong.a - errors.b - wrong.b
        if row.low <= mended + METRICS[metric].floor and row.b - row.a <= 2 * mended:
            return replace(row, status=Status.SAME, note="in place of errors or wrong answers")
    return row
