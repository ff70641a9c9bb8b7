"""Reasons not to pass a run even though its expectations held."""

import re
from collections.abc import Iterator

import numpy as np

from stagestorm.judge.effects import met_a_call
from stagestorm.judge.expectations import stated
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Scope, judged_run, scope_of
from stagestorm.judge.slips import SLIP_S, Spell, overrun, spells_of
from stagestorm.outcomes import Outcome
from stagestorm.record.events import PART_DOWN
from stagestorm.record.fault_problems import CallsUnseen, Untested
from stagestorm.record.manifest import Outline, Window
from stagestorm.record.problems import Reason
from stagestorm.units import count_of, format_s

_ONE_ACTOR = re.compile(r"actor-(\d+)")


class PartDown(Reason, frozen=True):
    part: str
    what: str
    at_s: float

    def sentence(self) -> str:
        return (
            f"{self.part} {self.what} at {format_s(round(self.at_s, 1))}. That is the harness's "
            "trouble, and no fault of the target."
        )


class Ungraded(Reason, frozen=True):
    answers: int
    error: str

    def sentence(self) -> str:
        answers = count_of(self.answers, "answer")
        return f"The plan's check could not grade {answers}: {self.error}"


class NoAnswers(Reason, frozen=True):
    def sentence(self) -> str:
        return "Not one request got an answer."


class NeverInjected(Reason, frozen=True):
    fault: str

    def sentence(self) -> str:
        return f"Fault {self.fault} was never injected."


class NoRequestInFlight(Untested, frozen=True):
    actor: int | None = None

    def sentence(self) -> str:
        where = "" if self.actor is None else f" in actor-{self.actor}"
        return f"Fault {self.fault} met no traffic: no request was in flight{where} during it."


class StartedLate(Reason, frozen=True):
    fault: str
    late_s: float

    def sentence(self) -> str:
        return f"Fault {self.fault} started {format_s(self.late_s)} late."


class LiftedLate(Reason, frozen=True):
    fault: str

    def sentence(self) -> str:
        return f"Fault {self.fault} was lifted late, or never."


class OutlastedLoad(Reason, frozen=True):
    fault: str
    load_s: float

    def sentence(self) -> str:
        ended = format_s(round(self.load_s, 1))
        return f"Fault {self.fault} was cut short, as the load ended at {ended}."


class SpellsMissed(Reason, frozen=True):
    fault: str
    had: int
    planned: int

    def sentence(self) -> str:
        return f"Fault {self.fault} had {self.had} of its {self.planned} spells."


class HiddenByWarmup(Reason, frozen=True):
    fault: str

    def sentence(self) -> str:
        return f"Fault {self.fault} lay mostly within the warm-up, which is not judged."


def parts_down(ledger: Ledger) -> list[Reason]:
    downs = ledger.events_of(PART_DOWN).drop_duplicates(["subject", "value"])
    return [
        PartDown(part, what, max(0.0, float(at_s)))
        for part, what, at_s in zip(downs["subject"], downs["value"], downs["at_s"], strict=True)
    ]


def excuses_for_abort(ledger: Ledger) -> list[Reason]:
    """What the harness did that may have met the condition on which the run was aborted."""
    found = parts_down(ledger)
    if (ledger.ended_s[ledger.once(overrun)] <= ledger.load_stopped_s).any():
        found += (r for r in _about_faults(ledger) if isinstance(r, StartedLate | LiftedLate))
    return found


def standing_problems(ledger: Ledger) -> list[Reason]:
    """The recorded ones, less any doubt that the recording itself settles."""
    return [
        problem
        for problem in ledger.recording.manifest.problems
        if not isinstance(problem, CallsUnseen)
        or not met_a_call(ledger, problem.fault, problem.dependencies)
    ]


def doubts(ledger: Ledger) -> Iterator[Reason]:
    yield from parts_down(ledger)
    yield from standing_problems(ledger)
    yield from _about_faults(ledger)
    everything = ledger.select(judged_run(ledger.outline))
    if crashed := everything.count(ledger.ungraded):
        first = int((ledger.ungraded & everything.mask).argmax())
        message = ledger.recording.full_requests([first])["message"].iloc[0]
        yield Ungraded(crashed, str(message))
    got_through = ledger.ended_in([Outcome.OK, Outcome.DEGRADED, Outcome.WRONG])
    if ledger.outline.answers_expected and not everything.count(got_through):
        yield NoAnswers()


def _about_faults(ledger: Ledger) -> Iterator[Reason]:
    for fault in ledger.outline.faults:
        if not (real := spells_of(ledger, fault)):
            yield NeverInjected(fault.name)
        elif not _met_a_request(ledger, fault, actor := _hampered_actor(ledger, fault)):
            yield NoRequestInFlight(fault.name, actor)
        elif slip := _slip(fault, real, ledger.outline.duration_s):
            yield slip
    for fault in hidden_by_warmup(ledger.outline):
        yield HiddenByWarmup(fault.name)


def hidden_by_warmup(outline: Outline) -> list[Window]:
    """The faults that lie mostly within it, and outside every window that a bound is `during`."""
    clauses = [e.clause for e in stated(outline) if e.clause.relation == "during"]
    judged = [judged_run(outline), *(scope_of(clause, outline) for clause in clauses)]

    def is_judged(fault: Window) -> bool:
        covered_s, reached_s = 0.0, fault.start_s
        for scope in sorted(judged, key=lambda scope: scope.start_s):
            end_s = min(fault.end_s, scope.end_s)
            covered_s += max(0.0, end_s - max(reached_s, scope.start_s))
            reached_s = max(reached_s, end_s)
        return covered_s >= fault.duration_s / 2

    early = (fault for fault in outline.faults if fault.start_s < outline.warmup_s)
    return [fault for fault in early if not (fault.inert or is_judged(fault))]


def _hampered_actor(ledger: Ledger, fault: Window) -> int | None:
    """The one actor in which it can be met. An actor's death is met by every request."""
    actor = _ONE_ACTOR.fullmatch(fault.aim)
    if fault.family != "process" or not actor:
        return None
    deaths = ledger.deaths[ledger.deaths["subject"] == fault.aim]
    died = fault.type == "kill_actor" or (
        fault.type == "memory_pressure" and deaths["at_s"].between(fault.start_s, fault.end_s).any()
    )
    return None if died else int(actor[1])


def _met_a_request(ledger: Ledger, fault: Window, actor: int | None) -> bool:
    sent = ledger.select(Scope(0.0, fault.end_s)).mask & ~ledger.ended_in([Outcome.UNSENT])
    if actor is not None:
        sent &= ledger.column("actor") == actor
    due_s = ledger.due_s[sent]
    ended_s = np.fmax(due_s, ledger.ended_s[sent])
    return any(((due_s < end_s) & (ended_s >= start_s)).any() for start_s, end_s in fault.spells)


def _slip(fault: Window, real: list[Spell], run_s: float) -> Reason | None:
    planned = fault.spells
    for spell in real:
        if spell.started_late:
            return StartedLate(fault.name, float(spell.real_start_s - spell.start_s))
        if spell.lifted_late(run_s):
            return LiftedLate(fault.name)
    # Only a locustfile's shape class can end the load before a fault.
    if fault.end_s - run_s > SLIP_S:
        return OutlastedLoad(fault.name, run_s)
    return SpellsMissed(fault.name, len(real), len(planned)) if len(real) < len(planned) else None
