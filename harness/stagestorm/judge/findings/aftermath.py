"""The quiet time after a fault, in which the target has no excuse for being unwell."""

from collections.abc import Iterator

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.scope import Scope, after
from stagestorm.record.events import ACTOR_REPLACED, FAULT_ENDED, SERVICE_RESTARTED
from stagestorm.record.manifest import Window

_MIN_S = 5.0
_MIN_REQUESTS = 20
_BACK = {"kill_actor": ACTOR_REPLACED, "kill_service": SERVICE_RESTARTED}


def aftermaths(ledger: Ledger) -> Iterator[tuple[Window, Selection]]:
    """Each fault that was lifted and followed by enough load, with the requests sent in it."""
    outline, ended = ledger.outline, ledger.events_of(FAULT_ENDED)
    for fault in outline.faults:
        lifted_s = ended.loc[ended["subject"] == fault.name, "at_s"]
        if lifted_s.empty or any(f.start_s < fault.end_s < f.end_s for f in outline.faults):
            continue
        start_s = max(fault.end_s, float(lifted_s.max()))
        if fault.type in _BACK:
            # What was killed has an excuse until it has started again.
            back_s = ledger.events_of(_BACK[fault.type])["at_s"]
            back_s = back_s[back_s.between(fault.end_s, after(fault, outline).end_s)]
            if back_s.empty:
                continue
            start_s = max(start_s, float(back_s.max()))
        sent = ledger.select(Scope(start_s, after(fault, outline).end_s)).where(
            ~ledger.harness_failed
        )
        if sent.count() < _MIN_REQUESTS:
            continue
        # The run may have been cut short, or the load may have stopped.
        watched = Scope(start_s, float(ledger.due_s[sent.mask].max()))
        if round(watched.duration_s) >= _MIN_S:
            yield fault, Selection(ledger, watched, sent.mask)
