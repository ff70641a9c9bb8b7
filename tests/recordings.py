"""Written-out recordings, saved and reopened through the real writer and reader."""

from stagestorm.judge.verdict import judge
from stagestorm.outcomes import Outcome
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Manifest, Outline, Window
from stagestorm.record.reader import Recording
from stagestorm.record.rows import Detail, EventRow, RequestRow
from stagestorm.record.tables import Writer

TIMEOUT_S = 5.0


def request(outcome="ok", latency_ms=20.0, lag_ms=0.5, kind=None, case=0, **detail):
    """A row with no id or time yet."""
    outcome = Outcome(outcome)
    if outcome is Outcome.TIMEOUT:
        latency_ms = TIMEOUT_S * 1000
    if outcome in (Outcome.LOST, Outcome.UNSENT):
        latency_ms = lag_ms = None
    why = Detail(kind, **detail) if kind else None
    return RequestRow(0, case, 0.0, outcome, 0, latency_ms, lag_ms, detail=why)


def over_time(what, seconds, per_s=100):
    """Evenly spaced requests, each what `what(due_s)` gives."""
    return [what(index / per_s) for index in range(int(seconds * per_s))]


def fault(name, start_s, duration_s):
    return Window(name, "fault", start_s, duration_s)


def record(
    folder, rows, expect=(), *, seconds=10, faults=(), phases=None, tags=None, stages=(),
    events=None, resources=(), calls=(), answers_expected=True, outline=None, **manifest,
):  # fmt: skip
    """Rows with no time are spread over `seconds`. Faults are on time unless `events` says."""
    windows = (*(phases or [Window("all", "phase", 0.0, seconds)]), *faults)
    plan = Outline(
        "test", len(rows), TIMEOUT_S, windows, tuple(expect), tags or {},
        answers_expected=answers_expected, **(outline or {}),
    )  # fmt: skip
    if events is None:
        events = [EventRow(at_s, FAULT_STARTED, f.name) for f in faults for at_s, _ in f.intervals]
        events += [EventRow(at_s, FAULT_ENDED, f.name) for f in faults for _, at_s in f.intervals]
    placed = [
        row._replace(id=index, due_s=row.due_s or round(index * seconds / len(rows), 9))
        for index, row in enumerate(rows)
    ]
    with Writer(folder, plan) as writer:
        writer.requests(placed[::-1])
        writer.stages(stages)
        writer.events(events)
        writer.resources(resources)
        writer.calls(calls)
    Manifest(plan=plan, **{"complete": True, **manifest}).save(folder)
    return folder


def judged(folder, rows, expect=(), **options):
    return judge(Recording.open(record(folder, rows, expect, **options)))


def verdicts(summary):
    return {expectation.text: expectation.verdict for expectation in summary.expectations}
