"""When faults were really on, and where that differs from the plan."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Mask, harmful_faults
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Window

# A fault that starts or ends later than this no longer matches the window that bears its name.
SLIP_S = 0.5


class Spell(NamedTuple):
    """One stretch of a fault, as it was planned and as it happened."""

    start_s: float
    end_s: float
    real_start_s: float
    real_end_s: float
    """Infinite if it was never lifted."""

    @property
    def started_late(self) -> bool:
        allowed_s = min(SLIP_S, max(self.end_s - self.start_s, SLIP_S / 2) / 2)
        return self.real_start_s - self.start_s > allowed_s

    def lifted_late(self, run_s: float) -> bool:
        return min(self.real_end_s, run_s) - self.end_s > SLIP_S


def real_spans(ledger: Ledger) -> dict[str, list[tuple[float, float]]]:
    """By fault, when each of its injections and lifts was confirmed."""
    changes = ledger.events_of(FAULT_STARTED, FAULT_ENDED)
    spans: dict[str, list[tuple[float, float]]] = {}
    active: dict[str, float] = {}
    for kind, name, at_s in zip(changes["type"], changes["subject"], changes["at_s"], strict=True):
        if kind == FAULT_STARTED:
            active.setdefault(name, at_s)
        elif name in active:
            spans.setdefault(name, []).append((active.pop(name), at_s))
    for name, start_s in active.items():
        spans.setdefault(name, []).append((start_s, math.inf))
    return spans


def spells_of(ledger: Ledger, fault: Window) -> list[Spell]:
    """Those that took place."""
    real = ledger.once(real_spans).get(fault.name, [])
    return [Spell(*planned, *span) for planned, span in zip(fault.spells, real, strict=False)]


def harmful_spells(ledger: Ledger) -> Iterator[Spell]:
    for fault in harmful_faults(ledger.outline):
        yield from spells_of(ledger, fault)


def overrun(ledger: Ledger) -> Mask:
    """The requests whose fate a fault that was on past its planned end may explain.

    A recovery may take any time, so they reach to the next fault, or to the end of the run.
    """
    outline, met = ledger.outline, np.zeros(len(ledger.due_s), dtype=bool)
    for spell in harmful_spells(ledger):
        missed = spell.started_late and spell.real_start_s > spell.end_s
        if missed or spell.lifted_late(outline.duration_s):
            later_s = (start_s for start_s in outline.spell_starts_s if start_s > spell.real_end_s)
            from_s, until_s = spell.start_s if missed else spell.end_s, next(later_s, math.inf)
            met |= (np.fmax(ledger.due_s, ledger.ended_s) >= from_s) & (ledger.due_s < until_s)
    return met
