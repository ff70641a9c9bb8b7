"""The result of measuring a metric, and the notes that say why one is missing or uncertain.

Code reads a note's `why`. `str()` gives its sentence, which is only for people.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from stagestorm.units import format_number, format_s


class Why(StrEnum):
    sentence: str

    def __new__(cls, value: str, sentence: str) -> Self:
        member = str.__new__(cls, value)
        member._value_, member.sentence = value, sentence
        return member

    NO_REQUESTS = "no_requests", "no request is due in its window"
    TOO_FEW = "too_few", "it needs {needed:,} requests and had {had:,}"
    HARNESS = (
        "harness",
        "harness errors (late sends, slow checks, lost requests) could change the result",
    )
    HARNESS_DOWN = "harness_down", "a part of the harness was down in its window"
    OVERRUN = "overrun", "a fault was still on after its planned end"
    STOPPED_EARLY = "stopped_early", "the load stopped before its window was over"
    NOT_COMPUTED = "not_computed", "it was not computed"
    METRIC_CRASHED = "metric_crashed", "{error}"

    NO_ANSWERS = "no_answers", "no request in it was answered or timed out"
    ON_TIMEOUT = "on_timeout", "it lands on a timeout"
    STAGE_NEVER_RAN = "stage_never_ran", "stage '{stage}' never ran to an end in it"

    NO_STATUS = "no_status", "no request in it got an HTTP status"
    NOT_STREAMED = "not_streamed", "no answer in it was a stream or a completion"
    NO_TOKEN_GAP = "no_token_gap", "no answer in it was streamed in more than one token"
    NO_TOKEN_COUNT = "no_token_count", "no answer in it had a count of tokens"
    ON_NO_TOKEN = "on_no_token", "it lands on a request that got no first token"

    NO_ROUTES = (
        "no_routes",
        "no case expects a route: give one a check such as router.route: billing",
    )
    NONE_ROUTED = "none_routed", "no request in it that expects a route was seen to get one"
    ROUTES_UNKNOWN = (
        "routes_unknown",
        "the route of {count:,} of the requests is not known, and they decide it",
    )

    WHICH_DEPENDENCY = "which_dependency", "it needs (dependency=NAME), with one of {choices}"
    CALLS_BY_TAG = "calls_by_tag", "a dependency's calls cannot be told apart by tag"
    CALLS_NOT_COUNTED = (
        "calls_not_counted",
        "calls to {dependency} were not counted: only those through the HTTP proxy of an http or "
        "https dependency are",
    )
    NO_CALLS = "no_calls", "no call to {dependency} was seen: does the target read `env`?"
    NO_CALL_STATUS = "no_call_status", "no call in it got an HTTP status"
    CALLS_HIDDEN = "calls_hidden", "calls that {fault} stopped on the way were not counted"
    CALLS_HELD = "calls_held", "{fault} may have held calls back until after the window"

    REMOTE_MEMORY = "remote_memory", "the target is a server, and its memory is not the actors'"
    NO_MEMORY = "no_memory", "memory was not sampled often enough in it"

    NO_ACTOR = "no_actor", "no request in it reached an actor"
    NO_BREAKER = (
        "no_breaker",
        "no breaker of {owner} opened in the whole run, or none emits breaker.changed",
    )
    BREAKER_WAS_OPEN = "breaker_was_open", "a breaker was already open when {fault} started"
    BREAKER_WAS_CLOSED = "breaker_was_closed", "no breaker was open during {fault}"
    BREAKER_DIED = "breaker_died", "an actor died with its breaker open"
    BREAKER_UNMOVED = "breaker_unmoved", "an actor's breaker was not {state} after {watched_s}"
    BREAKER_TOO_SOON = (
        "breaker_too_soon",
        "an actor's breaker was not {state} after {watched_s}: too short to tell",
    )

    FAULT_NOT_OVER = "fault_not_over", "the run stopped before {fault} was over"
    OTHER_FAULT_ACTIVE = "other_fault_active", "{fault} is still active when it ends"
    NOTHING_AFTER = "nothing_after", "no request is due after it"
    NO_BASELINE = "no_baseline", "it needs {needed} ok answers before the fault to compare with"
    NOT_RECOVERED = "not_recovered", "it had not settled in the {watched_s} after the fault"
    RECOVERY_TOO_SOON = (
        "recovery_too_soon",
        "it had not settled in the {watched_s} after the fault: too short to tell",
    )
    NEXT_CAME = "next_came", "it had not settled when the next fault came, {watched_s} later"
    LOAD_ROSE = (
        "load_rose",
        "it stayed slow, but the load had risen, which may be why. Keep the load level across "
        "the fault",
    )
    SHORT_BASELINE = (
        "short_baseline",
        "some answers stayed slow, but the {answers} before the fault are too few to compare "
        "with. Start the fault later",
    )
    DOWN_AT_END = (
        "down_at_end",
        "it was still failing when the run ended, with the fault on. Leave time after the fault",
    )
    FAILING_AT_END = "failing_at_end", "it was down from {from_s} to the end"
    USERS_STUCK = "users_stuck", "no request was answered from {from_s} to {to_s}"
    ALL_IN_FLIGHT = (
        "all_in_flight",
        "no request ended before the first fault: start that fault later",
    )
    WORST_STRETCH = "worst_stretch", "from {from_s} to {to_s}"
    BACKLOG_GREW = (
        "backlog_grew",
        "it was offered {offered_per_s}, and its backlog was still growing at the end",
    )


class Note:
    """A `Why`, and the values that its sentence names. Their units are in their names."""

    def __init__(self, why: Why, **values: Any) -> None:
        self.why, self.values = why, values

    def __str__(self) -> str:
        return self.why.sentence.format_map({n: _shown(n, v) for n, v in self.values.items()})


def _shown(name: str, value: Any) -> Any:
    if name.endswith("_per_s"):
        return f"{format_number(value)}/s"
    return format_s(round(value, 2)) if name.endswith("_s") else value


_HARNESS = Note(Why.HARNESS)


@dataclass(frozen=True)
class Measure:
    """A value, and the range that it could have had if the harness had made no errors.

    Infinity stands for a timeout, or for an end of the range that is not known.
    """

    observed: float
    low: float
    high: float
    samples: int = 0
    at_least: bool = False
    """The true value is above `observed` by an unknown amount."""
    note: Note | None = None
    if_undecided: Note = _HARNESS
    """What to say if `low` and `high` lie on different sides of a bound."""

    @classmethod
    def exact(cls, value: float, samples: int = 0, note: Note | None = None) -> "Measure":
        return cls(value, value, value, samples, note=note)

    def divided_by(self, divisor: float) -> "Measure":
        observed, low, high = (v / divisor for v in (self.observed, self.low, self.high))
        return replace(self, observed=observed, low=low, high=high)


@dataclass(frozen=True)
class Unmeasured:
    reason: Note
