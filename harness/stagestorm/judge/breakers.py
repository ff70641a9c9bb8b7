"""When circuit breakers opened and closed. Each actor has its own, so the slowest counts."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.judge.scope import Scope, after
from stagestorm.record.events import BREAKER_CHANGED
from stagestorm.record.manifest import Window


@dataclass(frozen=True)
class OpenInterval:
    """A time during which one actor's breaker was not closed."""

    breaker: str
    actor: int
    opened_s: float
    ended_s: float = math.inf
    died: bool = False
    """The interval ended because the actor died, not because the breaker closed."""


def open_intervals(ledger: Ledger) -> list[OpenInterval]:
    found: list[OpenInterval] = []
    changes = ledger.events_of(BREAKER_CHANGED).dropna(subset=["actor"])
    for (breaker, actor), own in changes.groupby(["subject", "actor"], observed=True, dropna=False):
        index = int(own["actor"].iloc[0])
        died_s = ledger.deaths.loc[ledger.deaths["actor"] == actor, "at_s"]
        deaths = [(at_s, "died") for at_s in died_s]
        interval = None
        for at_s, state in sorted(
            [*zip(own["at_s"], own["value"], strict=True), *deaths], key=lambda change: change[0]
        ):
            if interval is None and state == "open":
                interval = OpenInterval(str(breaker), index, at_s)
            elif interval and state in ("closed", "died"):
                found.append(replace(interval, ended_s=at_s, died=state == "died"))
                interval = None
        if interval:
            found.append(interval)
    return found


def open_time(requests: Selection, window: Window, stage: str | None = None) -> Measure:
    """The time from the window's start until every actor with requests had opened a breaker."""
    ledger = requests.ledger
    known, until_s = _intervals_of(ledger, stage), after(window, ledger.outline).end_s
    actors = ledger.column("actor")[requests.mask & ~ledger.harness_failed]
    took_s = []
    for actor in np.unique(actors[~np.isnan(actors)]).astype(int).tolist():
        own = [interval for interval in known if interval.actor == actor]
        opened_s = [s.opened_s for s in own if window.start_s <= s.opened_s < until_s]
        if not opened_s and any(s.opened_s < window.start_s < s.ended_s for s in own):
            raise Unmeasured(Why.BREAKER_WAS_OPEN, fault=window.name)
        took_s.append(min(opened_s, default=math.inf) - window.start_s)
    if not took_s:
        raise Unmeasured(Why.NO_ACTOR)
    return _measure(requests, max(took_s), "open")


def close_time(requests: Selection, window: Window, stage: str | None = None) -> Measure:
    """The time from the window's end until every breaker that it opened had closed for good."""
    known, span = _intervals_of(requests.ledger, stage), requests.scope
    known = [s for s in known if s.opened_s < span.end_s and s.ended_s > window.start_s]
    if not known:
        raise Unmeasured(Why.BREAKER_WAS_CLOSED, fault=window.name)
    if any(interval.died and interval.ended_s < span.end_s for interval in known):
        raise Unmeasured(Why.BREAKER_DIED)
    closed_s = max(interval.ended_s for interval in known)
    took_s = max(0.0, closed_s - span.start_s) if closed_s < span.end_s else math.inf
    return _measure(requests, took_s, "closed")


def _measure(requests: Selection, took_s: float, state: str) -> Measure:
    """A breaker changes state only on a call, so late or unsent requests may have delayed it."""
    ledger, scope = requests.ledger, requests.scope
    until_s = scope.start_s + min(took_s, scope.duration_s)
    meanwhile = ledger.select(Scope(scope.start_s, until_s)).mask
    excused_s = float(np.nan_to_num(ledger.own_delay_ms[meanwhile]).max(initial=0)) / 1000
    if (failed := meanwhile & ledger.harness_failed).any():
        excused_s += until_s - float(ledger.due_s[failed].min())
    if math.isfinite(took_s):
        return Measure(took_s, max(0.0, took_s - excused_s), took_s)
    note = Note(Why.BREAKER_UNMOVED, state=state, watched_s=scope.duration_s)
    low = math.nextafter(max(0.0, scope.duration_s - excused_s), math.inf)
    too_soon = Note(Why.BREAKER_TOO_SOON, **note.values)
    return Measure(scope.duration_s, low, math.inf, at_least=True, note=note, if_undecided=too_soon)


def _intervals_of(ledger: Ledger, stage: str | None) -> list[OpenInterval]:
    known = ledger.once(open_intervals)
    if stage:
        events = ledger.recording.read("events", ["subject", "data"], {"type": [BREAKER_CHANGED]})
        changes = events.dropna().drop_duplicates().itertuples(index=False)
        named = {breaker for breaker, data in changes if json.loads(data).get("stage") == stage}
        known = [s for s in known if s.breaker in named or f"{s.breaker}.".startswith(f"{stage}.")]
    if not known:
        raise Unmeasured(Why.NO_BREAKER, owner=f"stage {stage}" if stage else "the target")
    return known
