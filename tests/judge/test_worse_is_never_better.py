"""Making a request or a fault turn out worse never improves the verdict.

Two changes are not worse in that sense, as recovery and backlog compare later requests with earlier
ones. A target that is as bad before a fault as after it has nothing to recover from. And an outage
that lasts until a relapse is one slow recovery, which only a stated bound limits.
"""

import random

import pytest

from recordings import fault, record, request
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.reasons import verdict_of
from stagestorm.judge.verdict import judge_expectations
from stagestorm.outcomes import Outcome
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Window
from stagestorm.record.reader import Recording
from stagestorm.record.rows import EventRow, Exchange, StageRow

RANK = {"pass": 0, "inconclusive": 1, "fail": 2}
SECONDS, PER_S = 20, 20
BOUNDS = [
    *("p50 < 40ms", "p95 < 400ms", "p95(stage=s) < 400ms", "ttft_p95 < 400ms", "max < 2s"),
    *("error_rate < 20%", "goodput > 80%", "ok_rate > 70%", "p95 < 1s during late"),
]
AFTER_A_FAULT = ["recovery < 3s after f0", "goodput > 90% after f0", "p95 < 2s during f0"]
WORSE = {
    Outcome.OK: ["degraded", "error", "timeout", "wrong"],
    Outcome.DEGRADED: ["error", "timeout", "wrong"],
    Outcome.ERROR: ["timeout"],
}


def experiment(draw):
    """A run that is mostly healthy, so that its verdict has room to go either way."""
    faults = [fault(f"f{n}", 4 + 8 * n, draw.choice([1, 2])) for n in range(draw.randrange(3))]
    rows = []
    outages = [(f.start_s, f.end_s + draw.choice([0, 0, 1, 4, 99])) for f in faults]
    symptom = draw.choice([("ok", 20), ("ok", 300), ("degraded", 20), ("error", 2), ("error", 900)])
    noise = draw.choice([0, 0, 0.004, 0.02])
    for index in range(SECONDS * PER_S):
        due_s, (outcome, latency_ms) = (index + 0.5) / PER_S, ("ok", 20)
        if any(start_s <= due_s < end_s for start_s, end_s in outages):
            outcome, latency_ms = symptom
        elif draw.random() < noise:
            outcome = draw.choice(["error", "degraded"])
        rows.append(request(outcome, latency_ms * draw.uniform(0.9, 1.1))._replace(due_s=due_s))
    expect = draw.sample(BOUNDS + (AFTER_A_FAULT if faults else []), draw.randrange(3))
    return {"rows": rows, "expect": expect, "faults": faults}


def judge(folder, rows, expect, faults, **options):
    def first_token(row):
        return Exchange(200, row.latency_ms if row.outcome in ("ok", "degraded") else None, None)

    def stage(index, row):
        status = {"error": "fail", "timeout": "unfinished"}.get(row.outcome, "ok")
        return StageRow(index, "s", row.due_s, row.latency_ms, status)

    folder.mkdir(exist_ok=True)
    phases = [Window("early", "phase", 0, 10), Window("late", "phase", 10, 10)]
    stages = [stage(index, row) for index, row in enumerate(rows)]
    rows = [row._replace(exchange=first_token(row)) for row in rows]
    record(folder, rows, expect, faults=faults, phases=phases, stages=stages, **options)
    ledger = Ledger(Recording.open(folder))
    judged = judge_expectations(ledger)
    return RANK[verdict_of(ledger, judged)[0]], {j.metric for j in judged if j.verdict != "pass"}


def worsened(draw, row):
    if draw.random() < 0.3 and row.outcome is not Outcome.TIMEOUT:
        return row._replace(latency_ms=min(4999, row.latency_ms * draw.choice([2, 30])))
    outcome = draw.choice(WORSE.get(row.outcome, [row.outcome]))
    return request(outcome, row.latency_ms)._replace(due_s=row.due_s)


@pytest.mark.parametrize("seed", range(40))
def test_worse_requests(tmp_path, seed):
    draw = random.Random(seed)
    run = experiment(draw)
    rows, (rank, unmet) = run["rows"], judge(tmp_path, **run)
    for _ in range(4):
        first, count, step = draw.randrange(len(rows)), draw.choice([1, 3, 30]), draw.choice([1, 5])
        for index in range(first, min(len(rows), first + count * step), step):
            rows[index] = worsened(draw, rows[index])
        moved_a_baseline = any(first / PER_S < f.start_s for f in run["faults"])
        least = RANK["pass"] if moved_a_baseline and unmet == {"recovery"} else rank
        rank, unmet = judge(tmp_path, **run)
        assert rank >= least


@pytest.mark.parametrize("seed", range(10))
def test_a_fault_that_went_worse(tmp_path, seed):
    """It came late, was lifted late or never, or never came.

    What a fault does past its planned end is the harness's doing, so that run need not fail.
    """
    draw = random.Random(seed)
    while not (run := experiment(draw))["faults"]:
        pass
    on_time, _ = judge(tmp_path, **run)
    for late_start_s, late_end_s in [(0.8, 0), (0, 3), (0, None), (None, None)]:
        events = [
            EventRow(at_s + late_s, kind, f.name)
            for f in run["faults"]
            for at_s, late_s, kind in [
                (f.start_s, late_start_s, FAULT_STARTED),
                (f.end_s, late_end_s, FAULT_ENDED),
            ]
            if late_s is not None
        ]
        overran = late_start_s is not None and late_end_s != 0
        least = max(RANK["inconclusive"], RANK["pass"] if overran else on_time)
        assert judge(tmp_path, **run, events=events)[0] >= least
