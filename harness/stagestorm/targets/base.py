"""The one interface that every kind of target is behind."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Protocol
from uuid import UUID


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
    def not_retried(cls, stage: str, error: str | None) -> "Failure":
        message = f"it returned retry(), and nothing retried it: {error}"
        return cls("retry_not_retried", message, stage)

    @classmethod
    def bypassed(cls, stage: str, error: str) -> "Failure":
        kind = "breaker_skipped" if error.startswith("Circuit breaker") else "stage_skipped"
        return cls(kind, f"it was skipped but reported as OK: {error}", stage, silent=True)


Result = Answer | Blocked | Failure


class Target(Protocol):
    @property
    def stages(self) -> Collection[str]:
        """The names of its stages; empty if it is not a pipeline."""

    async def call(self, call: Call) -> Result:
        """Serve one request. An exception is an open failure."""


async def attempt(target: Target, call: Call) -> Result:
    try:
        return await target.call(call)
    except GeneratorExit:
        raise
    except BaseException as error:
        # Even SystemExit and CancelledError: whatever the target raises is its own failure.
        return Failure.of(error)
