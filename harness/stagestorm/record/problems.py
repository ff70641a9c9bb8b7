"""What went wrong with an experiment itself. Each kind is a class with fields and a sentence.

This module has the base class and the problems of the run and its processes. The rest are in
`fault_problems` and `outbound`. Code reads the class and its fields. `str()` is only for output.
A class's name and fields are stored in `run.json`, so renaming one changes the format.
"""

import re
from collections.abc import Callable
from typing import ClassVar, Self

import msgspec
from msgspec.structs import asdict, replace

from stagestorm.record.folder import unwritable
from stagestorm.units import count_of, format_bytes, format_s


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Reason(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=_snake_case, tag_field="kind"
):
    """One reason why a run is not a pass. The judge adds its own kinds, which are not saved."""

    node: str | None = None
    """The machine of a cluster that it happened on."""
    log: str | None = None
    """The file in `logs/` that has the details."""

    template: ClassVar[str]
    """The sentence, with a `{field}` for each value. Override `sentence` if it needs more."""

    def sentence(self) -> str:
        return self.template.format_map(asdict(self))

    def __str__(self) -> str:
        where = f"On {self.node}: " if self.node else ""
        return where + self.sentence() + (f" See logs/{self.log}." if self.log else "")

    def masked(self, mask: Callable[[str], str]) -> Self:
        """Any field may quote a plan or another program, and so hold a secret."""
        return replace(self, **{k: mask(v) for k, v in asdict(self).items() if isinstance(v, str)})


class Opaque(Reason, frozen=True):
    """Text from a format 1 run, another program or a user's package. Code never parses it."""

    text: str

    template = "{text}"


# Why the load stopped early.


class Aborted(Reason, frozen=True):
    at_s: float
    condition: str
    shown: str
    """The observed value, formatted for people."""

    def sentence(self) -> str:
        return f"Aborted at {_moment(self.at_s)} by {self.condition}: observed {self.shown}."


class Unsteady(Reason, frozen=True):
    condition: str
    shown: str
    """The observed value or why there is none, formatted for people."""

    template = "Not steady, so no fault was injected: {condition}: {shown}."


class OutOfBudget(Reason, frozen=True):
    template = "It was cut short, as the search's budget ran out."


class DiskFailed(Reason, frozen=True):
    at_s: float
    errno: int | None
    error: str
    folder: str | None = None
    """None for the run folder."""
    huge_log: tuple[str, int] | None = None
    """The name and size of a log that took most of the space."""

    def sentence(self) -> str:
        error = OSError(self.errno, self.error) if self.errno else OSError(self.error)
        name, size = self.huge_log or ("", 0)
        flood = f", but logs/{name} had grown to {format_bytes(size)}" if name else ""
        return (
            f"{unwritable(self.folder or 'the run folder', error)} at {_moment(self.at_s)}, so the "
            f"run was stopped. This is not the target's fault{flood}."
        )


class CoordinatorDied(Reason, frozen=True):
    at_s: float

    def sentence(self) -> str:
        return (
            f"Stagestorm's own process was killed or crashed at about {_moment(self.at_s)}. "
            "This is not the target's fault. What had been recorded by then was recovered."
        )


class AbortUnmeasured(Reason, frozen=True):
    condition: str

    template = "The abort condition {condition} could never be measured."


# Processes and nodes.


class ProcessDied(Reason, frozen=True):
    process: str
    how: str = "died"

    template = "{process} {how} during the run."


class WorkerLost(Reason, frozen=True):
    process: str

    template = "{process} died or hung."


class RestartFailed(Reason, frozen=True):
    process: str
    error: str

    template = "{process} never came back: {error}."


class RestartHung(Reason, frozen=True):
    process: str
    waited_s: float

    template = "{process} never came back: it was still starting after {waited_s:.0f}s."


class NodeDown(Reason, frozen=True):
    name: str
    silent_s: float | None = None
    """None if its connection ended."""

    def sentence(self) -> str:
        if self.silent_s is None:
            return f"{self.name} died, or its connection was cut."
        return f"{self.name} did not answer for {self.silent_s:g}s."


class ClockOff(Reason, frozen=True):
    error_ms: float

    template = (
        "its clock may be {error_ms:.0f} ms off, so faults met other requests than the "
        "timeline shows."
    )


# A locustfile.


class LocustfileEndedRun(Reason, frozen=True):
    at_s: float

    def sentence(self) -> str:
        return f"The locustfile ended the run itself, at {format_s(self.at_s)}."


class UsersStuck(Reason, frozen=True):
    users: int

    def sentence(self) -> str:
        return (
            f"{count_of(self.users, 'user')} of the locustfile had not finished a task a whole "
            "timeout after the end, so a request may have gone unseen."
        )


class UsersStopped(Reason, frozen=True):
    users: int

    def sentence(self) -> str:
        return (
            f"The locustfile's shape stopped {count_of(self.users, 'user')} who had been waiting "
            "for a whole timeout, so a request may have gone unseen."
        )


class UsersDied(Reason, frozen=True):
    users: int
    in_on_start: bool = False

    def sentence(self) -> str:
        how = "in on_start" if self.in_on_start else "of an exception"
        return f"The locustfile had {count_of(self.users, 'user')} die {how}."


class LocustfileSlowToQuit(Reason, frozen=True):
    waited_s: float

    def sentence(self) -> str:
        return f"The locustfile took over {format_s(self.waited_s)} to quit."


class LocustfileExitCode(Reason, frozen=True):
    code: int

    template = "The locustfile set its exit code to {code}."


class LocustfileRaised(Reason, frozen=True):
    template = "The locustfile raised an exception outside a task."


def _moment(at_s: float) -> str:
    return format_s(round(at_s, 1))
