"""The rows of a run folder's tables. Times in seconds count from the start of the load."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Self

import msgspec

from stagestorm.masking import Secrets
from stagestorm.outcomes import Kind, Outcome


class _Frequent(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Made for every request. As named tuples, these would keep the garbage collector busy."""

    def _replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


class Detail(NamedTuple):
    """Why a request was not `ok`, as far as that is known."""

    kind: str | None = None
    stage: str | None = None
    message: str | None = None
    input: str | None = None
    expected: str | None = None
    got: str | None = None
    got_empty: bool | None = None
    """Whether the wrong answer's value was absent, null, or an empty text, list or mapping."""

    def masked(self, secrets: Secrets) -> "Detail":
        """Fit to save: each text is cut short too."""
        kind, stage = (name and secrets.name(name) for name in (self.kind, self.stage))
        texts = (self.message, self.input, self.expected, self.got)
        message, input_, expected, got = (text and secrets.excerpt(text) for text in texts)
        return Detail(kind, stage, message, input_, expected, got, self.got_empty)


TIMED_OUT = Detail(Kind.DEADLINE.value, message="no answer by the deadline")


class Exchange(_Frequent, frozen=True):
    """What was seen of an HTTP response, as far as it got."""

    status: int | None = None
    first_token_ms: float | None = None
    """From when the request was due."""
    token_gap_ms: float | None = None
    """The mean time between tokens."""
    longest_token_gap_ms: float | None = None
    output_tokens: int | None = None
    tokens_per_s: float | None = None


class RequestRow(_Frequent, frozen=True):
    """Latency is send lag + queue + service, but a timeout's is the deadline."""

    id: int
    case: int
    due_s: float
    outcome: Outcome
    actor: int | None = None
    latency_ms: float | None = None
    send_lag_ms: float | None = None
    queue_ms: float | None = None
    service_ms: float | None = None
    check_delay_ms: float | None = None
    """How much of the queue and service time the actor may have spent on checking answers."""
    checked: bool = False
    detail: Detail | None = None
    exchange: Exchange | None = None


class StageStatus(StrEnum):
    """Stageflow's five statuses, and three more for what it does not report."""

    OK = "ok"
    SKIP = "skip"
    CANCEL = "cancel"
    FAIL = "fail"
    RETRY = "retry"
    BYPASSED = "bypassed"
    """An interceptor, such as Stageflow's breaker, kept it from running and gave an error."""
    INTERRUPTED = "interrupted"
    """Its task was cancelled."""
    UNFINISHED = "unfinished"
    """It was still running when the run ended."""


class StageRow(_Frequent, frozen=True):
    request: int
    stage: str
    at_s: float
    duration_ms: float | None
    status: StageStatus
    left_running: bool = False
    """It went on after its request had ended."""


class EventRow(NamedTuple):
    at_s: float
    type: str
    subject: str | None = None
    """The stage, breaker or fault."""
    value: str | None = None
    """The route, tier, attempt or state."""
    actor: int | None = None
    request: int | None = None
    data: str | None = None
    """All that the event carried, as JSON."""


class ResourceRow(NamedTuple):
    at_s: float
    process: str
    role: str
    """`actor`, `generator`, `service`, `proxy` or `coordinator`."""
    rss_bytes: int
    cpu_percent: float
    loop_lag_ms: float | None = None
    """Of an actor: how late its event loop last ran a timer, or is by now in running one."""


class CallRow(NamedTuple):
    """One HTTP call that reached a dependency's HTTP proxy. `at_s` is when it arrived."""

    at_s: float
    dependency: str
    method: str
    path: str
    """Without its query, which may hold a key."""
    fingerprint: int
    """A hash of the method, URL and body, by which a repeat of a call can be told."""
    status: int | None
    """As the client saw it. None if it hung up first."""
    duration_ms: float
    retry_after_s: float | None = None
    """What the reply's Retry-After asked for, if it had one that could be read."""
    fault: str | None = None
    """The fault that changed the reply."""


class Sink:
    """Receives a run's rows as they arrive. `at_s` is still on the coordinator's clock.

    Override `add` to get the rows of every table, or a table's own method to get only those.
    """

    def add(self, table: str, rows: Sequence[Any]) -> None:
        pass

    def requests(self, rows: Sequence[RequestRow]) -> None:
        self.add("requests", rows)

    def stages(self, rows: Sequence[StageRow]) -> None:
        self.add("stages", rows)

    def events(self, rows: Sequence[EventRow]) -> None:
        self.add("events", rows)

    def resources(self, rows: Sequence[ResourceRow]) -> None:
        self.add("resources", rows)

    def calls(self, rows: Sequence[CallRow]) -> None:
        self.add("calls", rows)
