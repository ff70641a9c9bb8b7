"""A cache that makes one call for a missing entry, however many runs want it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from stageflow import StageCancellationRequested, StageContext, StageOutput, StageStatus
from stageflow.events import EventSink

from stagestorm.stages._wrapper import Runner, Wrapper, is_plain_function, require
from stagestorm.stages.events import FALLBACK_USED


@dataclass
class _PendingCall:
    """One call of the stage. If it ends with no result, the run that made it was cancelled.

    It is also the stage's event sink, since only an event tells that a fallback answered.
    """

    sink: EventSink | None
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    result: StageOutput | Exception | None = None
    fallbacks: list[dict[str, Any]] = field(default_factory=list)

    async def emit(self, *, type: str, data: dict[str, Any] | None) -> None:
        self._note(type, data)
        if self.sink is not None:
            await self.sink.emit(type=type, data=data)

    def try_emit(self, *, type: str, data: dict[str, Any] | None) -> None:
        self._note(type, data)
        if self.sink is not None:
            self.sink.try_emit(type=type, data=data)

    def _note(self, type: str, data: dict[str, Any] | None) -> None:
        if type == FALLBACK_USED:
            self.fallbacks.append({key: (data or {}).get(key) for key in ("stage", "tier")})


class CacheStage(Wrapper):
    """Keeps the OK outputs of `stage`, and lets runs that miss the same key share one call.

        retrieve = CacheStage(vector_search, key=lambda ctx: ctx.snapshot.input_text, ttl_s=30)
        pipeline = Pipeline().with_stage("retrieve", retrieve, "enrich")

    A failure, or an answer that came with the event `fallback.used`, is shared with the runs that
    waited for it, but not kept. If the run that makes the call is cancelled, one of those
    makes it again. Each run gets its own deep copy.

    Args:
        stage: A stage class, a stage instance or an async function of the context.
        key: Gives all that the output depends on, the tenant or the user included.
        ttl_s: How long an output is kept. At 0, only calls in progress are shared.
        max_entries: Past this many, the one that was used longest ago is dropped.
        clock: Gives the time in seconds.
    """

    def __init__(
        self,
        stage: Runner,
        *,
        key: Callable[[StageContext], Hashable],
        ttl_s: float,
        max_entries: int = 1024,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__({"miss": stage})
        require(is_plain_function(key), "key", key, "a function of the context, and not async")
        require(ttl_s >= 0, "ttl_s", ttl_s, "0 or more")
        require(max_entries >= 1, "max_entries", max_entries, "at least 1")
        self._key = key
        self._ttl_s = ttl_s
        self._max_entries = max_entries
        self._clock = clock
        self._entries: OrderedDict[Hashable, tuple[float, StageOutput]] = OrderedDict()
        self._calls: dict[Hashable, _PendingCall] = {}

    async def execute(self, ctx: StageContext) -> StageOutput:
        key = self._key(ctx)
        while (output := self._kept(key)) is None:
            if (call := self._calls.get(key)) is None:
                return await self._make_call(key, ctx)
            await call.ended.wait()
            ctx.raise_if_cancelled()
            if isinstance(call.result, Exception):
                raise call.result
            if call.result is not None:
                for fallback in call.fallbacks:
                    ctx.try_emit_event(FALLBACK_USED, fallback)
                return deepcopy(call.result)
        return deepcopy(output)

    async def _make_call(self, key: Hashable, ctx: StageContext) -> StageOutput:
        call = self._calls[key] = _PendingCall(ctx.event_sink)
        try:
            output = await self._run("miss", replace(ctx, event_sink=call))
            # A run that was cancelled must not pass its cancellation on to others.
            if not ctx.is_cancelled:
                call.result = deepcopy(output)
                if not call.fallbacks:
                    self._keep(key, call.result)
            return output
        except StageCancellationRequested:
            raise
        except Exception as error:
            call.result = error
            raise
        finally:
            del self._calls[key]
            call.ended.set()

    def _kept(self, key: Hashable) -> StageOutput | None:
        if (entry := self._entries.pop(key, None)) is None or entry[0] <= self._clock():
            return None
        self._entries[key] = entry
        return entry[1]

    def _keep(self, key: Hashable, output: StageOutput) -> None:
        if self._ttl_s and output.status is StageStatus.OK:
            self._entries[key] = self._clock() + self._ttl_s, output
            if len(self._entries) > self._max_entries:
                self._entries.popitem(last=False)
