"""All that an exploration has asked and learnt. It is whole after every trial."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from stagestorm.search.explore.model import Candidate, Observation, Symptom, Terms, load_text

Purpose = Literal["healthy", "hunt", "watch", "shrink", "control", "confirm"]
T = TypeVar("T")


class Step(NamedTuple):
    candidate: Candidate
    purpose: Purpose


Steps = Generator[Step, Observation, T]
"""Work that yields each trial that it needs, and is sent what was seen in it."""


@dataclass
class Discovery:
    minimal: Candidate
    symptom: Symptom
    symptoms: set[str]
    """The names of all that this cause has broken."""
    causes: list[Candidate]
    """The fewest faults that showed it, at full strength. Those after the first were merged."""
    sites: frozenset[str]
    first_trial: int
    confirmed_in: list[int]
    confirmed_after_s: float


@dataclass(frozen=True)
class Suspect:
    candidate: Candidate
    symptom: Symptom
    trial: int
    why: str = "there was no time to confirm it"


@dataclass
class Notebook:
    terms: Terms
    budget_s: float
    spent_s: float = 0.0
    trials: list[tuple[Step, Observation]] = field(default_factory=list)
    history: dict[Candidate, Observation] = field(default_factory=dict)
    loads: list[float] = field(default_factory=list)
    """Those at which the target is healthy, lowest first."""
    unhealthy: tuple[Candidate, Observation] | None = None
    """The run with no fault that ended the exploration."""
    outbound_stop: str = ""
    """What the outbound guard said, if it ended the exploration."""
    discoveries: list[Discovery] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    cooled: dict[Candidate, Observation] = field(default_factory=dict)
    """Trials that ended unrecovered, but did recover when they were watched for longer."""
    unwatched: list[Candidate] = field(default_factory=list)
    """Trials that ended just as one of those did, and have not been watched."""
    notes: list[str] = field(default_factory=list)

    @property
    def left_s(self) -> float:
        return self.budget_s - self.spent_s

    @property
    def trial_s(self) -> float:
        """How long an ordinary trial takes."""
        took_s = sorted(s.took_s for step, s in self.trials if not step.candidate.recovery_s)
        return took_s[len(took_s) // 2] if took_s else 0.0

    @property
    def causes(self) -> list[Candidate]:
        return [cause for discovery in self.discoveries for cause in discovery.causes]

    def run(self, candidate: Candidate, purpose: Purpose) -> Steps[Observation]:
        """A trial that the harness spoils is run once more."""
        for _ in range(2):
            seen = yield (step := Step(candidate, purpose))
            self.trials.append((step, seen))
            self.history[candidate] = seen
            self.spent_s += seen.took_s
            if seen.wrong_unprovoked and all(s.candidate.faults for s in self.suspects):
                symptom = Symptom("wrong", "an answer was wrong before any fault had started")
                why = "it comes and goes"
                self.suspects.append(
                    Suspect(Candidate((), candidate.load), symptom, seen.number, why)
                )
            if not seen.trouble:
                break
        return seen

    def look_up(self, candidate: Candidate, purpose: Purpose) -> Steps[Observation]:
        """Runs it only if it has not been run."""
        return self.history.get(candidate) or (yield from self.run(candidate, purpose))

    def sites_of(self, candidate: Candidate) -> frozenset[str]:
        """A dependency and the stage that calls it are one site."""
        callers = {
            place.name: place.caller
            for seen in reversed(self.history.values())
            for place in seen.places
            if place.caller
        }
        return frozenset(
            callers.get(f.place, f.place) if f.aim == "dependency" else f.place
            for f in candidate.faults
        )

    def describe(self, candidate: Candidate) -> str:
        return f"{candidate} at {load_text(candidate.load, self.terms)}"
