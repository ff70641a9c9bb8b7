"""What went wrong with an experiment itself: each kind with its data and its sentence.

Code reads the class and its fields. `str()` gives the sentence, which is only for output. These are
saved in `run.json`, so to add a kind, or to rename one or a field of it, is to change the format.
"""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, Self, Union

import msgspec
from msgspec.structs import asdict, replace

from stagestorm.inprocess.policy import endpoint
from stagestorm.record import remedies
from stagestorm.record.disk import unwritable
from stagestorm.record.outbound import Contact, listed
from stagestorm.units import count_of, format_bytes, format_s, format_share


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Reason(
    msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=_snake_case, tag_field="kind"
):
    """One reason why a run is not a pass. The judge adds kinds of its own, which are not saved."""

    node: str | None = None
    """The machine of a cluster that it happened on."""
    log: str | None = None
    """The file in `logs/` that tells more."""

    def sentence(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        where = f"On {self.node}: " if self.node else ""
        return where + self.sentence() + (f" See logs/{self.log}." if self.log else "")

    def masked(self, mask: Callable[[str], str]) -> Self:
        """Any field may quote a plan or another program, and so hold a secret."""
        return replace(self, **{k: mask(v) for k, v in asdict(self).items() if isinstance(v, str)})


class Opaque(Reason, frozen=True):
    """A sentence from a format 1 run, or another program's error. It is shown and never read."""

    text: str

    def sentence(self) -> str:
        return self.text


# Why the load stopped early.


class Aborted(Reason, frozen=True):
    at_s: float
    condition: str
    shown: str
    """What was observed, as people read it."""

    def sentence(self) -> str:
        return f"Aborted at {_moment(self.at_s)} by {self.condition}: observed {self.shown}."


class Unsteady(Reason, frozen=True):
    condition: str
    shown: str
    """What was observed or why nothing could be, as people read it."""

    def sentence(self) -> str:
        return f"Not steady, so no fault was injected: {self.condition}: {self.shown}."


class OutOfBudget(Reason, frozen=True):
    def sentence(self) -> str:
        return "It was cut short, as the search's budget ran out."


class DiskFailed(Reason, frozen=True):
    at_s: float
    errno: int | None
    error: str
    folder: str | None = None
    """None for the run folder."""
    huge_log: tuple[str, int] | None = None
    """The name and bytes of a log that took most of the room."""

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


class OutboundStop(Reason, frozen=True):
    """The outbound guard stopped the run. What the target did meanwhile is not held against it."""

    def what(self) -> str:
        raise NotImplementedError

    def remedies(self) -> Iterator[str]:
        raise NotImplementedError

    def sentence(self) -> str:
        return " ".join([self.what(), *(f"{remedy}." for remedy in self.remedies())])

    def in_lines(self) -> str:
        where = f"On {self.node}: " if self.node else ""
        return "\n    ".join([where + self.what(), *self.remedies()])


class CalledOut(OutboundStop, frozen=True):
    host: str
    port: int
    escaped: bool
    """It was seen only once it had connected."""
    caller: str | None = None

    def what(self) -> str:
        server = endpoint(self.host, self.port) if self.port else self.host
        did = "connected" if self.escaped else "tried to connect"
        how = "It could not be refused in time" if self.escaped else "It was refused"
        return (
            f"{self.caller or 'A process of the run'} {did} to {server}, which is not "
            f"loopback. {how}, and the run was stopped."
        )

    def remedies(self) -> Iterator[str]:
        return remedies.for_a_call(self.host, self.port, escaped=self.escaped)


class CallBlocked(OutboundStop, frozen=True):
    host: str
    port: int
    why: str

    def what(self) -> str:
        return f"{endpoint(self.host, self.port)} could not be reached: {self.why}."

    def remedies(self) -> Iterator[str]:
        yield "That is not the target's fault. Mend that variable, or put the host in NO_PROXY"


class SimulatorBypassed(OutboundStop, frozen=True):
    name: str
    servers: tuple[Contact, ...]
    variables: tuple[str, ...] = ()
    """Those that lead to the simulator."""

    def what(self) -> str:
        return (
            f"The target never called the simulated {self.name}, and called {listed(self.servers)} "
            "instead, which the plan does not declare."
        )

    def remedies(self) -> Iterator[str]:
        # The last to be called is the likeliest: a cache or a database comes before an LLM.
        last = self.servers[-1]
        return remedies.for_a_bypass(self.name, self.variables, last.host, last.port)


class AbortUnmeasured(Reason, frozen=True):
    condition: str

    def sentence(self) -> str:
        return f"The abort condition {self.condition} could never be measured."


# Processes and nodes.


class ProcessDied(Reason, frozen=True):
    process: str
    how: str = "died"

    def sentence(self) -> str:
        return f"{self.process} {self.how} during the run."


class WorkerLost(Reason, frozen=True):
    process: str

    def sentence(self) -> str:
        return f"{self.process} died or hung."


class RestartFailed(Reason, frozen=True):
    process: str
    error: str

    def sentence(self) -> str:
        return f"{self.process} never came back: {self.error}."


class RestartHung(Reason, frozen=True):
    process: str
    waited_s: float

    def sentence(self) -> str:
        return f"{self.process} never came back: it was still starting after {self.waited_s:.0f}s."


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

    def sentence(self) -> str:
        return (
            f"its clock may be {self.error_ms:.0f} ms off, so faults met other requests than the "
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

    def sentence(self) -> str:
        return f"The locustfile set its exit code to {self.code}."


class LocustfileRaised(Reason, frozen=True):
    def sentence(self) -> str:
        return "The locustfile raised an exception outside a task."


# The proxies.

ProxyAction = Literal["open", "inject", "lift", "count"]


class ProxyFailed(Reason, frozen=True):
    action: ProxyAction
    dependency: str
    error: str
    fault: str | None = None

    def sentence(self) -> str:
        action = {
            "open": "open a proxy to",
            "inject": f"inject {self.fault} on",
            "lift": f"lift {self.fault} from",
            "count": "count the traffic to",
        }[self.action]
        return f"Could not {action} {self.dependency}: {self.error}."


class ProxyChanged(Reason, frozen=True):
    dependency: str

    def sentence(self) -> str:
        return f"Something else changed the proxy to {self.dependency} during a fault."


class ProxyTakenOver(Reason, frozen=True):
    def sentence(self) -> str:
        return (
            "Something else on this machine made or redirected a proxy of the run's Toxiproxy, "
            "so that was killed. Calls to a dependency, and their keys, may have gone elsewhere."
        )


class NoProxyMetrics(Reason, frozen=True):
    def sentence(self) -> str:
        return (
            "Toxiproxy counts no traffic, so a run with TCP faults is inconclusive. "
            "Start it with -proxy-metrics."
        )


class HttpProxyStalled(Reason, frozen=True):
    over_s: float

    def sentence(self) -> str:
        return f"The HTTP proxy stood still for over {self.over_s:g}s, and held up calls meanwhile."


class HttpProxyRaised(Reason, frozen=True):
    def sentence(self) -> str:
        return "The HTTP proxy failed on a call."


class HttpProxySilent(Reason, frozen=True):
    def sentence(self) -> str:
        return "Could not tell what the HTTP faults met: http-proxy did not answer."


class CertificateUntrusted(Reason, frozen=True):
    dependency: str
    error: str

    def sentence(self) -> str:
        return (
            f"The HTTP proxy did not trust the certificate of {self.dependency}: {self.error}. "
            "For a private authority, set SSL_CERT_FILE."
        )


class CertificateRejected(Reason, frozen=True):
    """By a client, which would have accepted the dependency's own. Its failures are our doing."""

    dependency: str
    alert: str | None = None
    """None if every client hung up on seeing the certificate, without saying why."""

    def sentence(self) -> str:
        how = f"rejected it ({self.alert})" if self.alert else "hung up without sending a request"
        return (
            f"The HTTP proxy showed the run's certificate to a client of {self.dependency}, which "
            f"{how}. That is the harness's trouble, and no fault of the target. If the client pins "
            "a certificate or has a store of its own, write the upstream as host:port with no "
            "`env`, which passes its TLS on untouched. If it is Python, set no PYTHONPATH in its "
            "command: the service's `env` can."
        )


class TlsFailed(Reason, frozen=True):
    dependency: str
    error: str

    def sentence(self) -> str:
        return f"The HTTP proxy could not agree on TLS with {self.dependency}: {self.error}."


class UpstreamProxyFailed(Reason, frozen=True):
    """The proxy that the user's own variables name."""

    dependency: str
    error: str

    def sentence(self) -> str:
        return f"The HTTP proxy could not reach {self.dependency}: {self.error}."


class OutOfSockets(Reason, frozen=True):
    dependency: str

    def sentence(self) -> str:
        return f"The HTTP proxy had no socket to spare for {self.dependency}."


# Faults that could not be injected or lifted.


class SwitchUnconfirmed(Reason, frozen=True):
    fault: str
    on: bool
    actor: str
    waited_s: float

    def sentence(self) -> str:
        return (
            f"{self.actor} did not turn the fault {self.fault} {'on' if self.on else 'off'} within "
            f"{self.waited_s:g}s. Its event loop may be held."
        )


class NodeUnconfirmed(Reason, frozen=True):
    fault: str
    on: bool

    def sentence(self) -> str:
        return f"the {'start' if self.on else 'end'} of {self.fault} was not confirmed."


class AlreadyDead(Reason, frozen=True):
    fault: str
    service: str

    def sentence(self) -> str:
        return f"The fault {self.fault} found {self.service} dead already."


class SurvivedKill(Reason, frozen=True):
    fault: str
    service: str

    def sentence(self) -> str:
        return (
            f"The fault {self.fault} killed {self.service}, but its port still answers. "
            "Start the server itself in `command`, or use the fault `disconnect`."
        )


class TooLittleMemory(Reason, frozen=True):
    fault: str
    wanted_bytes: float

    def sentence(self) -> str:
        return (
            f"The fault {self.fault} was not injected: {format_bytes(self.wanted_bytes)} of "
            "pressure would leave this machine too little memory. Make it smaller, and use "
            "target.memory_limit to run an actor out of memory."
        )


# Faults that were injected, and tested nothing.


class Untested(Reason, frozen=True):
    fault: str


class DependencyUnused(Untested, frozen=True):
    dependency: str
    metrics_unsure: bool = False
    """The user's Toxiproxy has counted nothing at all, so it may not be counting."""

    def sentence(self) -> str:
        flag = " Was Toxiproxy started with -proxy-metrics?" if self.metrics_unsure else ""
        return (
            f"The fault {self.fault} met no traffic: nothing reached {self.dependency} through its "
            f"proxy in the whole run. Is it up, and does the target take its address from "
            f"`env`?{flag}"
        )


class NoCall(Untested, frozen=True):
    aim: str

    def sentence(self) -> str:
        return (
            f"The fault {self.fault} met no call to {self.aim} while it was active, so it tested "
            "nothing. If a cache hid it, put {request_id} in the inputs. If calls are rare, make "
            "the fault longer."
        )


class CallsUnseen(Untested, frozen=True):
    """The sockets left it open. The judge drops this if the recording shows a call."""

    aim: str
    dependencies: tuple[str, ...]

    def sentence(self) -> str:
        return (
            f"The fault {self.fault} may have tested nothing: no call to {self.aim} was seen to "
            "meet it, and it changed nothing by itself. If a cache hid it, put {request_id} in the "
            "inputs. If calls are rare, make the fault longer."
        )


class CutNothing(Untested, frozen=True):
    after_bytes: int
    carried_bytes: int

    def sentence(self) -> str:
        return (
            f"{self.fault} cut nothing: it waits for {count_of(self.after_bytes, 'byte')} on one "
            f"connection, and the whole run had {self.carried_bytes:,}. Lower `after`."
        )


class TooFewConnections(Untested, frozen=True):
    dependency: str
    share: float
    connections: int
    needed: int

    def sentence(self) -> str:
        return (
            f"{self.fault} may have hit no connection: it takes {format_share(self.share)} of "
            f"them, and {self.dependency} was seen to have "
            f"{count_of(self.connections, 'connection')} while it lasted. It needs "
            f"{self.needed:,}. Raise `share`, repeat it with `every`, or use an HTTP fault, whose "
            "share counts requests."
        )


class NoHttpCall(Untested, frozen=True):
    dependency: str
    unread: bool = False
    """The dependency had a connection in which calls could not be told apart."""
    filtered: bool = False
    """The fault has a `path` or a `method`."""

    def sentence(self) -> str:
        if self.unread:
            hint = (
                "HTTP/2, and TLS to the proxy's own address or to a server that asks for a "
                "client's certificate or that SSL_CERT_FILE does not vouch for, pass through "
                "untouched."
            )
        elif self.filtered:
            hint = "Do its `path` and `method` match, and does the target use `env`?"
        else:
            hint = "Does the target take its address from `env`?"
        return f"The fault {self.fault} met no request to {self.dependency}. {hint}"


class NoHttpCallChanged(Untested, frozen=True):
    dependency: str
    calls: int
    changes_bodies: bool

    def sentence(self) -> str:
        other = "another fault answered first"
        if self.changes_bodies:
            other = "no reply was a 2xx with a body"
        return (
            f"The fault {self.fault} changed none of its {count_of(self.calls, 'call')} to "
            f"{self.dependency}: its share is too small for so few, or {other}."
        )


class NoStageCall(Untested, frozen=True):
    aim: str
    share: float

    def sentence(self) -> str:
        hint = "Check that requests reach it while the fault lasts"
        if self.share < 1:
            hint += f", and often enough for a share of {self.share * 100:g}%"
        return f"The fault {self.fault} met no call to {self.aim}, so it tested nothing. {hint}."


class NeverTookHold(Untested, frozen=True):
    aim: str
    fills_memory: bool

    def sentence(self) -> str:
        slow = ", or too slow to fill the memory" if self.fills_memory else ""
        return f"The fault {self.fault} never took hold: {self.aim} was dead or frozen{slow}."


def _moment(at_s: float) -> str:
    return format_s(round(at_s, 1))


def _kinds(base: type[Reason]) -> Iterator[type[Reason]]:
    for kind in base.__subclasses__():
        yield from _kinds(kind) if kind.__subclasses__() else [kind]


if TYPE_CHECKING:
    AnyReason = Reason
else:
    # To decode a field, msgspec needs the union of the classes that it may hold.
    AnyReason = Union[*_kinds(Reason)]
