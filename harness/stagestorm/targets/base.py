"""What passes between an actor and any kind of target: a call, its result and its trace."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol
from uuid import UUID

from stagestorm.errors import KeyPath, Problem
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.address import Address
from stagestorm.plan.cases import Case
from stagestorm.plan.plain_data import path_parts
from stagestorm.plan.target import Endpoint
from stagestorm.record.rows import Exchange, StageStatus

# Loading a plan imports this module, and must not import Stageflow.
if TYPE_CHECKING:
    from stagestorm.plan.model import Plan
    from stagestorm.targets.observer import Observer
    from stagestorm.targets.parts import Places


@dataclass(slots=True)
class ConversationState:
    """What the turns of one conversation share."""

    replies: list[Any] = field(default_factory=list)
    """Where `{reply.PATH}` is looked for, the latest first."""
    cookies: Any = None
    """The cookie jar, if a server has set any."""


@dataclass(slots=True)
class TargetCall:
    """One turn of one request, with `{request_id}` filled in. The target may change this copy."""

    request: int
    due_at: float
    """On the clock of `time.monotonic()`. A later turn is due when the one before it is over."""
    input: Any
    metadata: dict[str, Any]
    messages: list[dict[str, str]] = field(default_factory=list)
    """The earlier messages, oldest first: each has a `role` and a `content`."""
    extensions: dict[str, Any] | None = None
    session_id: UUID | None = None
    """Shared by the turns of a conversation."""
    session: ConversationState | None = None
    checked_paths: Collection[str] = ()

    @property
    def follows_a_reply(self) -> bool:
        return bool(self.session and self.session.replies)

    def checks(self, *keys: str) -> bool:
        """Whether the case has a check on a path through any of these keys."""
        return any(key in path_parts(path) for path in self.checked_paths for key in keys)


@dataclass(slots=True)
class Answer:
    """The target returned. `output` is what a case's paths lead into."""

    output: Any
    unjoined: Mapping[tuple[str, ...], Any] | None = None
    """For each stream whose text was not found: its path, and one of its events."""
    is_empty: bool = False
    """Whether a stream in it ended without any text."""


@dataclass(frozen=True, slots=True)
class Blocked:
    """A guard cancelled the request. `output` is what had been produced by then."""

    stage: str
    reason: str
    output: Any


@dataclass(frozen=True, slots=True)
class Failure:
    """The target failed. A `silent` failure is one that its caller would take for a success."""

    kind: str
    message: str
    stage: str | None = None
    silent: bool = False
    unsent: bool = False
    """The request was never sent, as when the harness ran out of sockets."""

    @classmethod
    def of(cls, error: BaseException, stage: str | None = None) -> "Failure":
        # A TaskGroup's wrapper says only that something failed.
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        try:
            message = str(error)
        except Exception:
            message = ""
        return cls(type(error).__name__, message, stage)

    @classmethod
    def not_retried(cls, stage: str | None, error: str | None) -> "Failure":
        message = f"it returned retry(), and nothing retried it: {error}"
        return cls("retry_not_retried", message, stage)

    @classmethod
    def not_in_reply(cls, error: Exception) -> "Failure":
        return cls("missing_in_reply", str(error))

    @classmethod
    def bypassed(cls, stage: str, error: str) -> "Failure":
        kind = "breaker_skipped" if error.startswith("Circuit breaker") else "stage_skipped"
        return cls(kind, f"it was skipped but reported as OK: {error}", stage, silent=True)


CallResult = Answer | Blocked | Failure


class BadReply(Exception):
    """Fails the call. `message` may be long: it is masked first, and then shortened."""

    def __init__(self, kind: str, message: str) -> None:
        self.failure = Failure(kind, message)


class OpenTarget(ABC):
    """A target that is ready for calls. `TargetKind.open` gives one."""

    stages: Collection[str] = ()
    places: "Places | None" = None
    """Where stage faults can be put, if it has stages."""

    @abstractmethod
    async def call(self, call: TargetCall) -> CallResult:
        """Serves one turn. Many run at once. An exception counts as an error of the target."""

    def problems(self, plan: "Plan", cases: Iterable[tuple[int, Case]]) -> Iterator[Problem]:
        """The plan's mistakes that only the built target shows. `cases` may be only the first."""
        return iter(())


@dataclass(frozen=True)
class ServerRoute:
    """How this run reaches the target's server."""

    origin: str | None = None
    """`http://127.0.0.1:PORT`, if the run started the server."""
    proxy_port: int | None = None
    """The loopback port to connect to in place of the server's own, if a fault aims at it."""

    def address(self, endpoint: Endpoint) -> Address:
        """The server's own address, for a Host header or a certificate's name."""
        address = Address.parse(self.origin) if self.origin else endpoint.address
        # `check` opens the target without starting its server, and sends nothing.
        return address or Address(LOOPBACK, 0, "http://")

    def connect_to(self, endpoint: Endpoint) -> tuple[str, int]:
        """The host and port to connect to. Any other address would bypass the plan's faults."""
        address = self.address(endpoint)
        return (LOOPBACK, self.proxy_port) if self.proxy_port else (address.host, address.port)


@dataclass(frozen=True)
class TargetContext:
    """What `TargetKind.open` is given."""

    plan: "Plan"
    code: Mapping[KeyPath, Any]
    """What each code reference names, by its key in the plan."""
    route: ServerRoute
    observer: "Observer"


class TokenTimer(Protocol):
    def exchange(self, status: int | None) -> Exchange: ...


@dataclass(slots=True, eq=False)
class Trace:
    """What has happened in one request. The tasks that it starts inherit it through `CURRENT`."""

    request: int
    recorded: bool = True
    """False for a call that is not part of the load."""
    ended: bool = False
    used_fallback: bool = False
    status: int | None = None
    """The HTTP status of the reply."""
    tokens: TokenTimer | None = None
    statuses: dict[str, StageStatus] = field(default_factory=dict)
    """How each stage last ended."""
    admitted: set[str] = field(default_factory=set)
    """The stages that the interceptors have let start."""
    bypass_errors: dict[str, str] = field(default_factory=dict)
    listed: set[str] = field(default_factory=set)
    """The stages that returned a list. Kept only with `record_parts`."""
    draws: dict[str, int] = field(default_factory=dict)
    """How many random draws each stage fault has made for this request."""
    at_deadline: Callable[[float], None] = field(default=lambda deadline_at: None)
    """Called with the deadline, if the call is still running then."""

    @property
    def exchange(self) -> Exchange | None:
        """The status and token times so far, so that a timeout records them too."""
        if self.tokens:
            return self.tokens.exchange(self.status)
        return None if self.status is None else Exchange(self.status)

    def watch(self, tokens: TokenTimer) -> None:
        """Of several streams in an answer, the first that has tokens is timed."""
        if not self.tokens or self.tokens.exchange(None).first_token_ms is None:
            self.tokens = tokens

    def next_turn(self) -> None:
        self.used_fallback, self.status, self.tokens = False, None, None
        self.statuses, self.admitted, self.bypass_errors = {}, set(), {}


CURRENT: ContextVar[Trace | None] = ContextVar("stagestorm_trace", default=None)

HARNESS = ""
"""The owner of Stagestorm's own work and of the plan's checks. It is never faulted or blamed."""

OWNER: ContextVar[str | None] = ContextVar("stagestorm_owner", default=None)
"""Whose code is running: a stage's name, the target's `code_name`, or `HARNESS`.

Tasks inherit it. It is None in a thread that inherits no context, which counts as the target's.
"""
