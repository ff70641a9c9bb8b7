"""Whether the recording itself shows that a fault met a call, where the sockets could not."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Floats, Mask
from stagestorm.judge.slips import real_spans
from stagestorm.outcomes import Outcome

_SLOWER, _SLOWER_SLACK_MS = 1.2, 10.0
_DEVIATIONS = 3

Span = tuple[float, float]


def met_a_call(ledger: Ledger, fault: str, dependencies: Sequence[str]) -> bool:
    """It did if an HTTP call was recorded during it, or if it alone changed how requests went."""
    real = ledger.once(real_spans)
    own = real.get(fault, [])
    wanted = {"dependency": dependencies}
    for part in ledger.recording.parts("calls", ["at_s", "duration_ms"], wanted):
        at_s = part["at_s"].to_numpy()
        if _overlaps(at_s, at_s + part["duration_ms"].to_numpy() / 1000, own).any():
            return True
    harmless = {fault, *(each.name for each in ledger.outline.faults if each.inert)}
    others = [span for name, spans in real.items() if name not in harmless for span in spans]
    ended_s = np.fmax(ledger.due_s, ledger.ended_s)
    alone = _overlaps(ledger.due_s, ended_s, own) & ~_overlaps(ledger.due_s, ended_s, others)
    before = ended_s < min((spans[0][0] for spans in real.values()), default=0.0)
    return _went_worse(ledger, alone & ~ledger.harness_failed, before & ~ledger.harness_failed)


def reaction_types(ledger: Ledger) -> list[str]:
    """The recorded events by which a pipeline tells of a call that failed."""
    types = ledger.recording.counts("events", "type")
    return [name for name in types if name.startswith(("retry.", "breaker.", "fallback."))]


def _overlaps(from_s: Floats, to_s: Floats, spans: Iterable[Span]) -> Mask:
    found = np.zeros(len(from_s), dtype=bool)
    for start_s, end_s in spans:
        found |= (from_s < end_s) & (to_s >= start_s)
    return found


def _went_worse(ledger: Ledger, during: Mask, before: Mask) -> bool:
    if not (during.any() and before.any()):
        return False
    off = ~ledger.ended_in([Outcome.OK, Outcome.BLOCKED])
    for part in ledger.events_in_parts(["request"], *reaction_types(ledger)):
        off[part["request"].drop_null().to_numpy()] = True
    # A target that always fails now and then does so during a fault too, by chance.
    expected = off[before].mean() * during.sum()
    if off[during].sum() > expected + _DEVIATIONS * math.sqrt(expected):
        return True
    net_ms = np.nan_to_num(ledger.latency_ms - ledger.own_delay_ms)
    return bool(np.median(net_ms[during]) > _SLOWER * np.median(net_ms[before]) + _SLOWER_SLACK_MS)
