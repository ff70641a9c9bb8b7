"""A fault that met calls and changed nothing, and so may be too mild to test much."""

from collections.abc import Iterator

import numpy as np

from stagestorm.judge.calls import call_span_s, calls_in, hiding_fault
from stagestorm.judge.doubts import doubts
from stagestorm.judge.effects import reaction_types
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.scope import Scope, during
from stagestorm.judge.summary import Finding
from stagestorm.outcomes import Outcome
from stagestorm.record.fault_problems import Untested
from stagestorm.record.manifest import Window
from stagestorm.units import count_of


def fault_unfelt(ledger: Ledger) -> Iterator[Finding]:
    outline = ledger.outline
    well = ledger.ended_in([Outcome.OK, Outcome.BLOCKED])
    before = ledger.select(Scope(0.0, min((f.start_s for f in outline.faults), default=0.0)))
    usual_ms = ledger.latency_ms[before.mask & well]
    untested = {doubt.fault for doubt in doubts(ledger) if isinstance(doubt, Untested)}
    for fault in outline.faults if len(usual_ms) else ():
        requests = ledger.select(during(fault))
        if fault.name in untested or not requests.count() or requests.count(~well):
            continue
        seen_ms, was_ms = (
            np.percentile(v, [50, 95]) for v in (ledger.latency_ms[requests.mask], usual_ms)
        )
        if (seen_ms > 1.1 * was_ms + 5).any() or _reacted(ledger, fault):
            continue
        if (why := _why(fault, requests)) is not None:
            yield Finding(
                "fault_unfelt",
                f"Nothing changed during {fault.name}: no failure, retry, fallback or delay.{why}",
                fault.name,
            )


def _reacted(ledger: Ledger, fault: Window) -> bool:
    parts = ledger.events_in_parts(["at_s"], *reaction_types(ledger))
    times_s = (part["at_s"].to_numpy() for part in parts)
    return any(((fault.start_s <= at_s) & (at_s <= fault.end_s)).any() for at_s in times_s)


def _why(fault: Window, requests: Selection) -> str | None:
    """None if the calls show that the fault was felt after all."""
    ledger, scope = requests.ledger, requests.scope
    on_calls = fault.family not in ("stage", "process") and fault.aim in ledger.outline.counted
    if not on_calls or hiding_fault(ledger.outline, scope, fault.aim):
        return ""
    from_s, to_s = call_span_s(ledger, scope)
    changed = {"dependency": [fault.aim], "fault": [fault.name]}
    for part in ledger.recording.parts("calls", ["at_s", "status"], changed):
        at_s, status = part["at_s"].to_numpy(), part["status"].to_numpy()
        if ((from_s <= at_s) & (at_s < to_s) & ~(status < 400)).any():
            return None
    calls = calls_in(ledger, scope, fault.aim)
    return (
        f" {fault.aim} got {count_of(len(calls), 'call')} for "
        f"{count_of(requests.count(), 'request')}."
    )
