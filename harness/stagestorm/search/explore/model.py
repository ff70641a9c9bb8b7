"""The data of an exploration: what a trial is asked to run, what it shows, and the state so far."""

import math
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from stagestorm.plan.fault import Hints, fault_class
from stagestorm.units import count_of, format_number

Aim = Literal["stage", "call", "dependency"]
Lingering = Literal["", "failing", "fallback", "slow"]
Purpose = Literal["healthy", "hunt", "watch", "shrink", "control", "confirm"]
T = TypeVar("T")

WRONG, RECOVERY = "wrong", "recovery"
SHORT_TRIAL_PER_S = 20.0
"""The lowest load at which a short trial still has enough requests."""

# A fault has woken a place if its use grew by this factor, and by this many calls a request.
_WOKEN_FACTOR, _WOKEN_GAIN = 3.0, 0.05


class TrialFault(Struct, frozen=True, omit_defaults=True):
    """A fault of a plan, without its times."""

    type: str
    aim: Aim
    place: str
    delay_ms: int = 0
    status: int = 0
    error: str = ""
    share: float = 1.0
    keys: tuple[tuple[str, str | int | float | bool], ...] = ()
    """Its other plan keys, as they are written."""

    @property
    def hints(self) -> Hints:
        return _hints_of(self.type)

    def __lt__(self, other: "TrialFault") -> bool:
        # The values of `keys` may be of types that cannot be compared with each other.
        mine, theirs = ((*astuple(fault)[:-1], repr(fault.keys)) for fault in (self, other))
        return mine < theirs

    def __str__(self) -> str:
        details = [self.status, self.error, self.delay_ms and f"{self.delay_ms}ms"]
        details += [f"{key}={value}" for key, value in self.keys]
        share = f" for {self.share:.0%} of calls" if self.share < 1 else ""
        return " ".join([self.type, *map(str, filter(None, details)), "on", self.place]) + share


@cache
def _hints_of(fault_type: str) -> Hints:
    """Cached, because ordering the candidates asks for it thousands of times."""
    return fault_class(fault_type).explore


class Candidate(Struct, frozen=True, omit_defaults=True):
    """Faults that start and end together under a level load. With none, it is a healthy run."""

    faults: tuple[TrialFault, ...]
    """Sorted, so that candidates with the same faults are equal. `of` sorts them."""
    load: float
    """Requests a second, or in a closed loop, users."""
    length: float = 1.0
    """How long the faults last, as a multiple of the usual."""
    recovery_s: float = 0.0
    """If set, recovery is expected within this long, and the load goes on until after that."""
    own_timeout: bool = False
    """Requests get the plan's timeout, and not the short one of trials."""

    @classmethod
    def of(cls, faults: Iterable[TrialFault], load: float, length: float = 1.0) -> "Candidate":
        return cls(tuple(sorted(faults)), load, length)

    def __str__(self) -> str:
        return " + ".join(map(str, self.faults)) or "no fault"


class FaultPlace(Struct, frozen=True, omit_defaults=True):
    """What a fault can be aimed at: a stage, a part of one, a function or a dependency."""

    name: str
    aim: Aim
    use: float | None = None
    """Calls for each request while the faults lasted. None where calls are not recorded."""
    http: bool = False
    inner: bool = True
    """False for a whole stage, whose exception nothing in the pipeline can catch."""
    lookup: bool = False
    """It is a lookup that may really find nothing, so a fault may empty its result."""
    caller: str = ""
    """For a dependency: the stage or part that calls it, if known."""
    error: str = ""
    """The exception that the plan's own faults raise there."""


class Symptom(Struct, frozen=True, omit_defaults=True):
    name: str
    """`wrong`, `recovery`, or the text of an expectation."""
    evidence: str = ""
    clear: bool = True
    """False if it was so near its bound that another run might not show it."""
    is_relapse: bool = False
    """Errors came back after the target had recovered."""


class Observation(Struct, frozen=True, omit_defaults=True):
    """What one trial showed."""

    places: tuple[FaultPlace, ...] = ()
    symptoms: tuple[Symptom, ...] = ()
    """Most serious first, and without those that the faults caused directly."""
    set_aside: tuple[str, ...] = ()
    """The names of the symptoms that the faults caused directly."""
    undecided: tuple[str, ...] = ()
    """The stated expectations that it could neither pass nor fail."""
    recovery_undecided: bool = False
    """The bound on recovery is undecided."""
    inconclusive_reason: str = msgspec.field(default="", name="trouble")
    """Why the trial is no evidence about the target. Empty if it is evidence."""
    unmet: tuple[TrialFault, ...] = ()
    """The faults that met no traffic."""
    failed: float = 0.0
    """The share of requests that failed with an error or timeout while the faults lasted."""
    cut_short: bool = False
    """Some requests met the trial's timeout, which is shorter than the plan's."""
    lingering: Lingering = ""
    """In what way the target had not recovered near the end."""
    open_breakers: tuple[str, ...] = ()
    """The breakers that were open at the end."""
    wrong_unprovoked: bool = False
    """An answer was wrong before any fault had started."""
    unchecked: bool = False
    """No answer was checked."""
    cold_s: float = 0.0
    """For how long the first requests were far slower than the rest."""
    p95_s: float = 0.0
    per_s: float = 0.0
    """Requests sent a second."""
    headroom_s: float | None = None
    """How much slower it could have been within every bound on latency."""
    took_s: float = 0.0
    number: int = 0
    """The trial's number."""

    def shows(self, name: str) -> Symptom | None:
        found = (symptom for symptom in self.symptoms if symptom.name == name)
        return None if self.inconclusive_reason else next(found, None)

    @property
    def conclusive(self) -> bool:
        return not (self.inconclusive_reason or self.unmet)


TrialHistory = Mapping[Candidate, Observation]
"""The trials so far, in order, with the latest observation of each."""


class ExploreSettings(Struct, frozen=True):
    """The settings that come from the plan and the command line."""

    usual_load: float
    peak_load: float
    closed_loop: bool = False
    max_load: float = math.inf
    """The limit on every trial's load, `usual_load` included."""
    recovery_s: float | None = None
    """How long recovery may take, if the plan or `--recovery` says."""
    skip: tuple[str, ...] = ()
    """Places, types of fault, and `TYPE:PLACE`."""
    bound_loads: tuple[float, ...] = ()
    """The loads above which some expectation, being about one phase, no longer applies."""


def load_text(load: float, settings: ExploreSettings) -> str:
    return count_of(int(load), "user") if settings.closed_loop else f"{format_number(load)}/s"


def woken(healthy: Observation, seen: Observation) -> list[FaultPlace]:
    """The places that a fault brought into use, or into much more use."""
    before = {(place.aim, place.name): place for place in healthy.places}

    def has_woken(place: FaultPlace) -> bool:
        was = before.get((place.aim, place.name), FaultPlace(place.name, place.aim))
        if not place.use:
            return False
        # A plain stage may run for every request, and look something up only when it is needed.
        if not was.use or (place.lookup and not was.lookup and place.aim == "stage"):
            return True
        return was.use < 1 / 2 and place.use >= max(_WOKEN_FACTOR * was.use, was.use + _WOKEN_GAIN)

    return list(filter(has_woken, seen.places))


class TrialRequest(NamedTuple):
    candidate: Candidate
    purpose: Purpose


Steps = Generator[TrialRequest, Observation, T]
"""A generator that yields each trial that it needs, and is sent the trial's observation."""


@dataclass
class Discovery:
    minimal: Candidate
    symptom: Symptom
    symptoms: set[str]
    """The names of all the symptoms of this cause."""
    causes: list[Candidate]
    """The fewest faults that showed it, at full strength. Those after the first were merged."""
    sites: frozenset[str]
    first_trial: int
    confirmed_in: list[int]
    confirmed_after_s: float


class Suspect(Struct, frozen=True):
    """A failure that is neither confirmed nor explained."""

    symptom: str
    evidence: str
    faults: tuple[TrialFault, ...]
    load: float
    trial: int
    why: str = "there was no time to confirm it"

    @classmethod
    def of(cls, candidate: Candidate, symptom: Symptom, trial: int) -> "Suspect":
        return cls(symptom.name, symptom.evidence, candidate.faults, candidate.load, trial)


@dataclass
class ExploreState:
    """All that an exploration has run and learnt. A report can be made after any trial."""

    settings: ExploreSettings
    budget_s: float
    spent_s: float = 0.0
    trials: list[tuple[TrialRequest, Observation]] = field(default_factory=list)
    history: dict[Candidate, Observation] = field(default_factory=dict)
    loads: list[float] = field(default_factory=list)
    """The loads at which the target is healthy, lowest first."""
    unhealthy: tuple[Candidate, Observation] | None = None
    """The run with no fault that ended the exploration."""
    outbound_stop: str = ""
    """What the outbound guard said, if it ended the exploration."""
    discoveries: list[Discovery] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    cooled: dict[Candidate, Observation] = field(default_factory=dict)
    """Trials that ended unrecovered, but did recover when they were watched for longer."""
    unwatched: list[Candidate] = field(default_factory=list)
    """Trials that ended in the same way as one in `cooled`, and have not been watched."""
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
        """Runs a trial, and runs it once more if it is inconclusive."""
        for _ in range(2):
            seen = yield (step := TrialRequest(candidate, purpose))
            self.trials.append((step, seen))
            self.history[candidate] = seen
            self.spent_s += seen.took_s
            if seen.wrong_unprovoked and all(suspect.faults for suspect in self.suspects):
                evidence, why = (
                    "an answer was wrong before any fault had started",
                    "it does not happen in every trial",
                )
                self.suspects.append(Suspect(WRONG, evidence, (), candidate.load, seen.number, why))
            if not seen.inconclusive_reason:
                break
        return seen

    def run_once(self, candidate: Candidate, purpose: Purpose) -> Steps[Observation]:
        """Returns the candidate's latest observation, and runs it only if it has none."""
        return self.history.get(candidate) or (yield from self.run(candidate, purpose))

    def sites_of(self, candidate: Candidate) -> frozenset[str]:
        """The faults' places, with each dependency replaced by the stage that calls it."""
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
        return f"{candidate} at {load_text(candidate.load, self.settings)}"
