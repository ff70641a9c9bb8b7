"""What a trial is asked, and what it answers. All of it is hashable, and msgspec can save it."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from stagestorm.units import count_of, format_number

Aim = Literal["stage", "call", "dependency"]
Lingering = Literal["", "failing", "fallback", "slow"]

WRONG, RECOVERY = "wrong", "recovery"
BRISK_PER_S = 20.0
"""The least load at which a trial can be short and still hold enough requests."""

# A place has woken if its use is this many times what it was, and has grown by this much.
_WOKEN_FACTOR, _WOKEN_GAIN = 3.0, 0.05


class Fault(Struct, frozen=True, order=True, omit_defaults=True):
    """A fault of a plan, without its times."""

    type: str
    aim: Aim
    place: str
    delay_ms: int = 0
    status: int = 0
    error: str = ""
    share: float = 1.0

    def __str__(self) -> str:
        details = [self.status, self.error, self.delay_ms and f"{self.delay_ms}ms"]
        share = f" for {self.share:.0%} of calls" if self.share < 1 else ""
        return " ".join([self.type, *map(str, filter(None, details)), "on", self.place]) + share


class Candidate(Struct, frozen=True, omit_defaults=True):
    """Faults that start and end together under a level load. With none, it is a healthy run."""

    faults: tuple[Fault, ...]
    """In order, so that equal candidates are equal. `of` sees to that."""
    load: float
    """Requests a second, or in a closed loop, users."""
    length: float = 1.0
    """How long the faults last, as a multiple of the usual."""
    recovery_s: float = 0.0
    """If set, recovery is expected within this long, and the load goes on until after that."""
    own_timeout: bool = False
    """Requests get the plan's timeout, and not the short one of trials."""

    @classmethod
    def of(cls, faults: Iterable[Fault], load: float, length: float = 1.0) -> "Candidate":
        return cls(tuple(sorted(faults)), load, length)

    def __str__(self) -> str:
        return " + ".join(map(str, self.faults)) or "no fault"


class Place(Struct, frozen=True, omit_defaults=True):
    """Something to aim at: a stage, a part of one, a function or a dependency."""

    name: str
    aim: Aim
    use: float | None = None
    """Calls for each request while the faults lasted. None where calls are not recorded."""
    http: bool = False
    inner: bool = True
    """False for a whole stage, whose exception nothing in the pipeline can catch."""
    lookup: bool = False
    """It may really find nothing, and is not the answer itself, so it is fair to empty it."""
    caller: str = ""
    """Of a dependency: the stage or part that calls it, if that could be told."""
    error: str = ""
    """The exception that the plan's own faults raise there."""


class Symptom(Struct, frozen=True, omit_defaults=True):
    name: str
    """`wrong`, `recovery`, or the text of an expectation."""
    evidence: str = ""
    clear: bool = True
    """False if it was so near the line that another run might not show it."""
    is_relapse: bool = False
    """Errors came back after the target had recovered."""


class Observation(Struct, frozen=True, omit_defaults=True):
    places: tuple[Place, ...] = ()
    symptoms: tuple[Symptom, ...] = ()
    """Gravest first, and without those that the faults themselves forged."""
    set_aside: tuple[str, ...] = ()
    """The names of those that they forged."""
    undecided: tuple[str, ...] = ()
    """The stated expectations that it could neither pass nor fail."""
    recovery_undecided: bool = False
    """The bound on recovery is one of them."""
    trouble: str = ""
    """Why the trial says nothing of the target, if so."""
    unmet: tuple[Fault, ...] = ()
    """The faults that met no traffic."""
    failed: float = 0.0
    """The share of requests that failed openly while the faults lasted."""
    cut_short: bool = False
    """Some requests timed out sooner than the plan's own timeout would have had them."""
    lingering: Lingering = ""
    """How the target was still not itself towards the end."""
    open_breakers: tuple[str, ...] = ()
    """At the end."""
    wrong_unprovoked: bool = False
    """An answer was wrong before any fault had started."""
    unchecked: bool = False
    """No answer met a check."""
    cold_s: float = 0.0
    """For how long the first requests were far slower than the rest."""
    p95_s: float = 0.0
    per_s: float = 0.0
    """Requests sent a second."""
    headroom_s: float | None = None
    """How much slower it could have been within every bound on latency."""
    took_s: float = 0.0
    number: int = 0
    """Of the trial."""

    def shows(self, name: str) -> Symptom | None:
        found = (symptom for symptom in self.symptoms if symptom.name == name)
        return None if self.trouble else next(found, None)

    @property
    def conclusive(self) -> bool:
        return not (self.trouble or self.unmet)


History = Mapping[Candidate, Observation]
"""The trials so far, in order, with the latest observation of each."""


class Terms(Struct, frozen=True):
    """What the plan and the command say of the search."""

    usual_load: float
    peak_load: float
    closed_loop: bool = False
    max_load: float = math.inf
    """No trial is above it, and nor is `usual_load`."""
    recovery_s: float | None = None
    """How long recovery may take, if that was said."""
    skip: tuple[str, ...] = ()
    """Places, types of fault, and `TYPE:PLACE`."""
    bound_loads: tuple[float, ...] = ()
    """The loads above which some expectation, being about one phase, no longer applies."""


def load_text(load: float, terms: Terms) -> str:
    return count_of(int(load), "user") if terms.closed_loop else f"{format_number(load)}/s"


def woken(healthy: Observation, seen: Observation) -> list[Place]:
    """The places that a fault brought into use, or into much more use."""
    before = {(place.aim, place.name): place for place in healthy.places}

    def has_woken(place: Place) -> bool:
        was = before.get((place.aim, place.name), Place(place.name, place.aim))
        if not place.use:
            return False
        # A plain stage may run for every request, and look something up only when it is needed.
        if not was.use or (place.lookup and not was.lookup and place.aim == "stage"):
            return True
        return was.use < 1 / 2 and place.use >= max(_WOKEN_FACTOR * was.use, was.use + _WOKEN_GAIN)

    return list(filter(has_woken, seen.places))
