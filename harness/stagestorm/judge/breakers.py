"""When circuit breakers opened and closed. Each actor has its own, so the slowest counts."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.scope import Scope, after, during
from stagestorm.record.manifest import Window

_CHANGED = "breaker.changed"


@dataclass(frozen=True)
class Spell:
    """A time for which one actor's breaker was not closed."""

    breaker: str
    actor: int
    opened_s: float
    ended_s: float = math.inf
    died: bool = False
    """It ended with its actor, and not by closing."""


def spells(ledger: Ledger) -> list[Spell]:
    found: list[Spell] = []
    changes = ledger.events_of(_CHANGED).dropna(subset=["actor"])
    for (breaker, actor), own in changes.groupby(["subject", "actor"], observed=True, dropna=False):
        index = int(own["actor"].iloc[0])
        died_s = ledger.deaths.loc[ledger.deaths["actor"] == actor, "at_s"]
        deaths = [(at_s, "died") for at_s in died_s]
        spell = None
        for at_s, state in sorted(
            [*zip(own["at_s"], own["value"], strict=True), *deaths], key=lambda change: change[0]
        ):
            if spell is None and state == "open":
                spell = Spell(str(breaker), index, at_s)
            elif spell and state in ("closed", "died"):
                found.append(replace(spell, ended_s=at_s, died=state == "died"))
                spell = None
        if spell:
            found.append(spell)
    return found


def open_time(ledger: Ledger, window: Window, stage: str | None = None) -> Measure | Unmeasured:
    """From the window's start until every actor that got requests in it had opened a breaker."""
    if not (known := _spells_of(ledger, stage)):
        return _silent(stage)
    requests, until_s = ledger.select(during(window)), after(window, ledger.outline).end_s
    actors = ledger.column("actor")[requests.mask & ~ledger.harness_failed]
    took_s = []
    for actor in np.unique(actors[~np.isnan(actors)]).astype(int).tolist():
        own = [spell for spell in known if spell.actor == actor]
        opened_s = [s.opened_s for s in own if window.start_s <= s.opened_s < until_s]
        if not opened_s and any(s.opened_s < window.start_s < s.ended_s for s in own):
            return Unmeasured(Note(Why.BREAKER_WAS_OPEN, fault=window.name))
        took_s.append(min(opened_s, default=math.inf) - window.start_s)
    if not took_s:
        return Unmeasured(Note(Why.NO_ACTOR))
    return _measure(requests, max(took_s), "open")


def close_time(ledger: Ledger, window: Window, stage: str | None = None) -> Measure | Unmeasured:
    """From the window's end until every breaker that it left open had closed, and stayed so."""
    if not (known := _spells_of(ledger, stage)):
        return _silent(stage)
    span = after(window, ledger.outline)
    known = [s for s in known if s.opened_s < span.end_s and s.ended_s > window.start_s]
    if not known:
        return Unmeasured(Note(Why.BREAKER_WAS_CLOSED, fault=window.name))
    if any(spell.died and spell.ended_s < span.end_s for spell in known):
        return Unmeasured(Note(Why.BREAKER_DIED))
    closed_s = max(spell.ended_s for spell in known)
    took_s = max(0.0, closed_s - span.start_s) if closed_s < span.end_s else math.inf
    return _measure(ledger.select(span), took_s, "closed")


def _measure(requests: Selection, took_s: float, state: str) -> Measure:
    """It takes calls to move a breaker, so requests sent late or never may be why it was slow."""
    ledger, scope = requests.ledger, requests.scope
    until_s = scope.start_s + min(took_s, scope.duration_s)
    meanwhile = ledger.select(Scope(scope.start_s, until_s)).mask
    excused_s = float(np.nan_to_num(ledger.own_delay_ms[meanwhile]).max(initial=0)) / 1000
    if (troubled := meanwhile & ledger.harness_failed).any():
        excused_s += until_s - float(ledger.due_s[troubled].min())
    if math.isfinite(took_s):
        return Measure(took_s, max(0.0, took_s - excused_s), took_s)
    note = Note(Why.BREAKER_UNMOVED, state=state, watched_s=scope.duration_s)
    low = math.nextafter(max(0.0, scope.duration_s - excused_s), math.inf)
    doubt = Note(Why.BREAKER_TOO_SOON, **note.values)
    return Measure(scope.duration_s, low, math.inf, at_least=True, note=note, doubt=doubt)


def _spells_of(ledger: Ledger, stage: str | None) -> list[Spell]:
    known = ledger.once(spells)
    if stage is None:
        return known
    events = ledger.recording.read("events", ["subject", "data"], {"type": [_CHANGED]})
    changes = events.dropna().drop_duplicates()
    named = {
        breaker
        for breaker, data in zip(changes["subject"], changes["data"], strict=True)
        if json.loads(data).get("stage") == stage
    }
    return [s for s in known if s.breaker in named or f"{s.breaker}.".startswith(f"{stage}.")]


def _silent(stage: str | None) -> Unmeasured:
    return Unmeasured(Note(Why.NO_BREAKER, owner=f"stage {stage}" if stage else "the target"))
