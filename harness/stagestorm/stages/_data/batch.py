"""Works through a batch so that a retry repeats only what did not get done."""

import asyncio
import hashlib
import json
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from stageflow import StageCancellationRequested, StageContext, StageKind, StageOutput, StageStatus

from stagestorm.stages._data.source import Source, bad_input, reader, require_count
from stagestorm.stages._failure import failure
from stagestorm.stages._retry import RetryStage
from stagestorm.stages._retry_after import seconds_to_wait
from stagestorm.stages._wrapper import Runner, Wrapper, describe, require

_ITEMS_A_TURN = 256


class _Item(NamedTuple):
    value: Any
    fingerprint: bytes


class _FinishedItem(NamedTuple):
    result: Any
    fingerprint: bytes


class _KeyConflictError(Exception):
    """A key came with another item than before."""


@dataclass
class _BatchProgress:
    """One run's progress, which outlasts its attempts and whatever the stage forgets meanwhile."""

    items: dict[str, _Item]
    results: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)
    processed: int = 0


_BATCH: ContextVar[_BatchProgress] = ContextVar("batch")


class IdempotentBatchStage(Wrapper):
    """Calls `process` for each item until it succeeds, and never after. It is all, or a failure.

        async def charge(order, key):
            return await payments.charge(order["cents"], idempotency_key=key)

        stage = IdempotentBatchStage(charge, source="load.orders", key=lambda order: order["id"])

    The output has `results`, one for each item in order; `processed`, how many calls succeeded in
    this run; and `replayed`, how many results were known already. Pass `key` on to whatever has
    the side effect: only it can tell whether a call that failed or was cancelled took effect.

    Args:
        process: An async function of an item and its key. It fails by raising.
        source: Where the list of items is.
        key: Gives an item's identity as text, the same in every run that sends it.
        concurrency: The most items of one batch in progress at once.
        retry: Wraps one pass over the unfinished items, as `partial(RetryStage, attempts=5)` does.
        retry_on: The exceptions worth another pass. After any other, the batch fails.
        remember: How many results are kept for later runs. The least recently used goes first.
    """

    def __init__(
        self,
        process: Callable[[Any, str], Awaitable[Any]],
        *,
        source: Source,
        key: Callable[[Any], str],
        concurrency: int = 1,
        retry: Callable[[Runner], Runner] = RetryStage,
        retry_on: type[Exception] | tuple[type[Exception], ...] = Exception,
        remember: int = 10_000,
    ) -> None:
        require(callable(process), "process", process, "an async function")
        require(callable(key), "key", key, "a function of an item")
        require_count("concurrency", concurrency)
        require_count("remember", remember)
        super().__init__({"retry": retry(self._one_pass)})
        self.name, self.kind = "batch", StageKind.WORK
        self._process = process
        self._read = reader(source)
        self._key = key
        self._concurrency = concurrency
        self._retry_on = retry_on
        self._remember = remember
        self._done: OrderedDict[str, _FinishedItem] = OrderedDict()
        self._in_progress: dict[str, asyncio.Future[_FinishedItem | None]] = {}

    async def execute(self, ctx: StageContext) -> StageOutput:
        values = self._read(ctx)
        if not isinstance(values, list | tuple):
            return bad_input("a list of items", values)
        keys, batch = [], _BatchProgress({})
        for value in values:
            key, item = self._key(value), _Item(value, _fingerprint(value))
            if not (isinstance(key, str) and key):
                return bad_input("`key` to give text that is not empty", key)
            known = self._done.get(key) or batch.items.get(key, item)
            if known.fingerprint != item.fingerprint:
                return _conflict(key)
            batch.items[key] = item
            # Taken now, before this batch's new results can push it out.
            if isinstance(known, _FinishedItem):
                self._done.move_to_end(key)
                batch.results[key] = known.result
            keys.append(key)
            if len(keys) % _ITEMS_A_TURN == 0:
                await asyncio.sleep(0)
        token = _BATCH.set(batch)
        try:
            output = await self._run("retry", ctx)
        finally:
            _BATCH.reset(token)
        if len(batch.results) < len(batch.items):
            return _incomplete(batch, output)
        results, replayed = [batch.results[key] for key in keys], len(keys) - batch.processed
        return StageOutput.ok(results=results, processed=batch.processed, replayed=replayed)

    async def _one_pass(self, ctx: StageContext) -> StageOutput:
        batch = _BATCH.get()
        left = [key for key in batch.items if key not in batch.results]
        batch.errors.clear()
        shared = iter(left)
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(self._concurrency, len(left))):
                workers.create_task(self._work(ctx, batch, shared))
        ctx.raise_if_cancelled()
        errors = list(batch.errors.values())
        for error in errors:
            if isinstance(error, StageCancellationRequested):
                raise error
            if isinstance(error, _KeyConflictError) or not isinstance(error, self._retry_on):
                return StageOutput.fail(describe(error))
        if not errors:
            return StageOutput.ok()
        wait_s = max(seconds_to_wait(getattr(error, "retry_after", None)) for error in errors)
        return StageOutput.retry(describe(errors[0]), {"retry_after": wait_s})

    async def _work(self, ctx: StageContext, batch: _BatchProgress, keys: Iterator[str]) -> None:
        for count, key in enumerate(keys, 1):
            if ctx.is_cancelled:
                return
            try:
                done = await self._once(batch, key)
                if done.fingerprint != batch.items[key].fingerprint:
                    raise _KeyConflictError(key)
                batch.results[key] = done.result
            except Exception as error:
                batch.errors[key] = error
            if count % _ITEMS_A_TURN == 0:
                await asyncio.sleep(0)

    async def _once(self, batch: _BatchProgress, key: str) -> _FinishedItem:
        """If another run is at this key, waits for it, and takes over if that comes to nothing."""
        while other := self._in_progress.get(key):
            if theirs := await asyncio.shield(other):
                return theirs
        if key in self._done:
            self._done.move_to_end(key)
            return self._done[key]
        mine = self._in_progress[key] = asyncio.get_running_loop().create_future()
        item, done = batch.items[key], None
        try:
            done = self._done[key] = _FinishedItem(
                await self._process(item.value, key), item.fingerprint
            )
        finally:
            del self._in_progress[key]
            mine.set_result(done)
        batch.processed += 1
        if len(self._done) > self._remember:
            self._done.popitem(last=False)
        return done


def _fingerprint(item: object) -> bytes:
    """Of what JSON and `_plain` can show. Other parts count only by their type."""
    try:
        text = json.dumps(item, sort_keys=True, default=_plain)
    except (TypeError, ValueError, RecursionError):
        text = ""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _plain(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump()
    if isinstance(value, Decimal):
        return str(value.normalize())
    if isinstance(value, date | Enum | PurePath | UUID):
        return str(value)
    return value.hex() if isinstance(value, bytes) else type(value).__name__


def _conflict(key: str) -> StageOutput:
    message = f"The key {key[:100]!r} was used for two different items."
    return failure(message, code="key_conflict", hint="Give each item a key of its own.", key=key)


def _incomplete(batch: _BatchProgress, last: StageOutput) -> StageOutput:
    for key, error in batch.errors.items():
        if isinstance(error, _KeyConflictError):
            return _conflict(key)
    left = [key for key in batch.items if key not in batch.results]
    why = f" {last.error}" if last.status is not StageStatus.OK and last.error else ""
    return failure(
        f"{len(left):,} of {len(batch.items):,} items are not done, first {left[0][:100]!r}.{why}",
        code="batch_incomplete",
        hint="Send the same batch again: the items that are done will not be repeated.",
        done=list(batch.results),
        left=left,
        errors={key: describe(error) for key, error in batch.errors.items()},
    )
