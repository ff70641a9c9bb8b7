"""Stops calling a dependency that keeps failing, and notices when it is back."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from stageflow import StageCancellationRequested, StageContext

from stagestorm.stages._wrapper import require
from stagestorm.stages.events import BREAKER_CHANGED

State = Literal["closed", "open", "half_open"]


class BreakerOpenError(Exception):
    """A breaker refused a call."""

    retry_after: float = 0.0
    """Seconds until the breaker allows a probe. `RetryStage` waits at least that long."""


class CircuitBreaker:
    """Opens after `failures` failures in a row, and allows one probe `reset_after_s` later.

    A probe that succeeds closes it, and one that fails opens it again.

        breaker = CircuitBreaker("orders-db", failures=5, reset_after_s=10)

        async def look_up(ctx):
            with breaker.protect(ctx):
                async with asyncio.timeout(1):
                    return {"order": await db.fetch(ctx.snapshot.input_text)}

    Put the timeout inside the block: from outside it looks like a cancellation, which says
    nothing about the dependency and is not counted.
    """

    def __init__(
        self,
        name: str,
        *,
        failures: int = 5,
        reset_after_s: float = 10.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        require(failures >= 1, "failures", failures, "at least 1")
        require(reset_after_s >= 0, "reset_after_s", reset_after_s, "0 or more")
        self.name = name
        self._failures = failures
        self._reset_after_s = reset_after_s
        self._clock = clock
        self._state: State = "closed"
        self._changes = 0
        self._failed_in_a_row = 0
        self._probe_due_at = 0.0
        self._probing = False

    @property
    def state(self) -> State:
        """The state as of the last call: it takes a call to move from `open` to `half_open`."""
        return self._state

    @contextmanager
    def protect(
        self, ctx: StageContext, *, ignore: type[Exception] | tuple[type[Exception], ...] = ()
    ) -> Iterator[None]:
        """Count the block as one call, failed if it raises; or raise `BreakerOpenError`.

        An exception in `ignore`, such as that for a bad request, counts neither way.
        """
        is_probe = self._admit(ctx)
        changes = self._changes
        try:
            yield
        except StageCancellationRequested:
            raise
        except ignore:
            raise
        except Exception:
            self._record(ctx, changes, failed=True)
            raise
        else:
            self._record(ctx, changes, failed=False)
        finally:
            # Also after a cancellation, or no call would ever be let through again.
            if is_probe:
                self._probing = False

    def _admit(self, ctx: StageContext) -> bool:
        """Let a call through, and say whether it is the probe."""
        if self._state == "closed":
            return False
        wait_s = self._probe_due_at - self._clock()
        if wait_s > 0 or self._probing:
            refusal = BreakerOpenError(f"The breaker {self.name} is {self._state}.")
            refusal.retry_after = max(wait_s, 0.0)
            raise refusal
        self._probing = True
        if self._state == "open":
            self._change(ctx, "half_open")
        return True

    def _record(self, ctx: StageContext, changes_at_start: int, *, failed: bool) -> None:
        # A call that began before the last change is old news: a slow failure from an outage
        # must not open a breaker that has closed since, nor a slow success close an open one.
        if changes_at_start != self._changes:
            return
        self._failed_in_a_row = self._failed_in_a_row + 1 if failed else 0
        if self._failed_in_a_row >= self._failures:
            self._probe_due_at = self._clock() + self._reset_after_s
            self._change(ctx, "open")
        elif self._state == "half_open":
            self._change(ctx, "closed")

    def _change(self, ctx: StageContext, state: State) -> None:
        self._state = state
        self._changes += 1
        ctx.try_emit_event(
            BREAKER_CHANGED, {"breaker": self.name, "state": state, "stage": ctx.stage_name}
        )
