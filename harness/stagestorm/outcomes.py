"""How a request ends, and how a run ends."""

from enum import IntEnum, StrEnum


class Outcome(StrEnum):
    """Every scheduled request ends in exactly one of these."""

    OK = "ok"
    DEGRADED = "degraded"
    BLOCKED = "blocked"
    WRONG = "wrong"
    ERROR = "error"
    TIMEOUT = "timeout"
    LOST = "lost"
    UNSENT = "unsent"


GOOD = (Outcome.OK, Outcome.DEGRADED, Outcome.BLOCKED)
ANSWERED = (*GOOD, Outcome.WRONG)
FAILED = (Outcome.ERROR, Outcome.TIMEOUT, Outcome.LOST)


class Kind(StrEnum):
    """The values of a request's `kind` that the judge acts on. Other values are only shown."""

    DEADLINE = "deadline"
    """A timeout that the actor saw."""
    ACTOR_BLOCKED = "actor_blocked"
    """A timeout that the actor did not report, because the target blocked its event loop."""
    ACTOR_DIED = "actor_died"
    """Lost with its actor. This counts against the target; any other loss is the harness's."""
    GENERATOR_DIED = "generator_died"
    CUT_SHORT = "cut_short"
    TOO_LATE = "too_late"
    """Unsent, because its deadline had passed before the generator got to it."""
    STAGE_TIMEOUT = "stage_timeout"
    """An error: Stageflow's own time limit for a stage ran out."""
    REFUSED = "refused"
    """An error: a guard blocked a request that was to be answered, once a fault had started."""
    BLOCKED_WRONGLY = "blocked_wrongly"
    """Wrong: a guard blocked a request that was to be answered, with no fault to excuse it."""
    CHECK_CRASHED = "check_crashed"
    """Answered, but its check crashed, so the answer may be right or wrong."""


CHECK_KIND = "check:"
"""A wrong answer's `kind` is this, followed by the path of the value that failed its check."""


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class ExitCode(IntEnum):
    PASS = 0
    FAIL = 1
    BAD_SETUP = 2
    INCONCLUSIVE = 3


def exit_code(verdict: Verdict, signal: int | None) -> int:
    """The code for a verdict, or the shell's code for the signal that interrupted the run."""
    return 128 + signal if signal else int(ExitCode[verdict.name])
