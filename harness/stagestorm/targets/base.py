"""The one interface that every kind of target is behind."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol
from uuid import UUID

from stagestorm.plan.plain_data import path_parts


@dataclass(slots=True)
class Session:
    """What the turns of one conversation share."""

    replies: list[Any] = field(default_factory=list)
    """Where `{reply.PATH}` is looked for, the latest first."""
    cookies: Any = None
    """Made by a target that is a server."""


@dataclass(slots=True)
class Call:
    """One turn of one request. All of it is the target's own copy, with `{request_id}` filled."""

    request: int
    due_at: float
    """On the clock of `time.monotonic()`. A later turn is due when the one before it is over."""
    input: Any
    metadata: dict[str, Any]
    messages: list[dict[str, str]] = field(default_factory=list)
    """What was said before, oldest first: each has a `role` and a `content`."""
    extensions: dict[str, Any] | None = None
    session_id: UUID | None = None
    """Shared by the turns of a conversation."""
    session: Session | None = None
    checked_paths: Collection[str] = ()

    @property
    def follows_a_reply(self) -> bool:
        return bool(self.session and self.session.replies)

    def checks(self, *keys: str) -> bool:
        """Whether the case has a check on a path through any of these keys."""
        return any(key in path_parts(path) for path in self.checked_paths for key in keys)


@dataclass(frozen=True)
class Route:
    """How to reach a target that is a server."""

    origin: str | None = None
    """`http://127.0.0.1:PORT`, if the run started the server."""
    proxy_port: int | None = None
    """The loopback port to connect to in place of the server's own, if a fault aims at it."""


@dataclass(slots=True)
class Answer:
    """The target returned. `output` is what a case's paths lead into."""

    output: Any
    unjoined: Mapping[tuple[str, ...], Any] | None = None
    """The path of each stream in it whose text was not found, and one of that stream's events."""
    is_empty: bool = False
    """A stream in it came to its end with no answer."""


@dataclass(frozen=True, slots=True)
class Blocked:
    """A guard cancelled the request. `output` is what had been produced by then."""

    stage: str
    reason: str
    output: Any


@dataclass(frozen=True, slots=True)
class Failure:
    """It failed: openly, or if `silent`, in a way that its caller would take for success."""

    kind: str
    message: str
    stage: str | None = None
    silent: bool = False
    unsent: bool = False
    """It never left: the harness ran out of something, such as sockets."""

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


Result = Answer | Blocked | Failure


class BadReply(Exception):
    """`message` may quote the target at length: it is masked before it is cut short."""

    def __init__(self, kind: str, message: str) -> None:
        self.failure = Failure(kind, message)


class Target(Protocol):
    @property
    def stages(self) -> Collection[str]:
        """The names of its stages; empty if it is not a pipeline."""

    async def call(self, call: Call) -> Result:
        """Serve one request. An exception is an open failure."""


async def attempt(target: Target, call: Call) -> Result:
    try:
        return await target.call(call)
    except BadReply as bad:
        return bad.failure
    except GeneratorExit:
        raise
    except BaseException as error:
        # Even SystemExit and CancelledError: whatever the target raises is its own failure.
        return Failure.of(error)
