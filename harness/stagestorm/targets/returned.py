"""What Python code returned, read to its end: an answer, or a failure that it did not raise."""

import copy
import gc
import threading
from collections import UserDict, deque
from collections.abc import AsyncIterable, Generator, Iterator, Mapping
from types import MappingProxyType, ModuleType
from typing import Any

from stageflow import StageOutput, StageResult

from stagestorm.plan.checks import show
from stagestorm.plan.target import StreamKeys
from stagestorm.targets.base import Answer, Call, Failure, Result
from stagestorm.targets.calling import in_thread
from stagestorm.targets.streams.fields import fields_of, is_stream, text_of
from stagestorm.targets.streams.framing import declared_framing
from stagestorm.targets.streams.holders import (
    STATUS_KEYS,
    body_of,
    is_lazy_iterable,
    media_type_of,
    opener_of,
    status_of,
)
from stagestorm.targets.streams.joiner import Habits, Joined, Stream
from stagestorm.targets.streams.whole import if_completion
from stagestorm.targets.trace import CURRENT

Path = tuple[str, ...]

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_MAPPINGS, _LISTS = (dict, MappingProxyType, UserDict), (list, tuple, deque)
_STAGE_OUTPUTS = (StageOutput, StageResult)
# False of scalars, and of most mappings that hold nothing else. It takes no look at their members.
_may_hold_objects = gc.is_tracked
# An object may lead to a client or a whole store, which is no part of the answer.
_MAX_OBJECTS, _MAX_DEPTH = 3, 32


class Reader:
    """One for each target, as it learns how the target's streams end."""

    def __init__(self, keys: StreamKeys) -> None:
        self._keys = keys
        self._habits: dict[Path, Habits] = {}

    async def result(self, value: Any, call: Call) -> Result:
        """Raises BadReply if a stream fails."""
        if type(value) in _SCALARS:
            return Answer(value)
        if isinstance(value, BaseException):
            return Failure.of(value)
        if (status := status_of(value)) is not None:
            return await self._response(value, status, call)
        if type(value) is dict and not _may_hold_objects(value):
            return if_completion(value, call) or Answer(value)
        if failure := _stage_failure(value) or _only_exceptions(value):
            return failure
        if opener_of(value) or is_lazy_iterable(value):
            return _with_fields(await self._read(value, (), call), _public_fields(value))
        if isinstance(value, AsyncIterable | Iterator):
            return await self._read(value, (), call)
        return if_completion(value, call) or await self.with_streams_read(value, call)

    async def with_streams_read(self, output: Any, call: Call) -> Result:
        """The answer with each iterator in it replaced by what it gave. Raises BadReply."""
        found: list[tuple[tuple[Any, ...], Any]] = []
        _find_iterators(output, (), 0, found, set())
        answer = Answer(output)
        # One stage may pass on another's iterator.
        read: dict[int, Result] = {}
        for steps, chunks in found:
            path = tuple(map(str, steps))
            if id(chunks) not in read:
                read[id(chunks)] = await self._read(chunks, path, call)
            if not isinstance(inner := read[id(chunks)], Answer):
                return inner
            answer.output = _replaced(answer.output, steps, inner.output)
            answer.is_empty |= inner.is_empty
            if inner.unjoined:
                answer.unjoined = {**(answer.unjoined or {}), path: inner.unjoined[()]}
        return answer

    async def _response(self, response: Any, status: int, call: Call) -> Result:
        # A 4xx may be the right answer to a bad input, if the case says so.
        if status >= 500 or (status >= 400 and not call.checks(*STATUS_KEYS)):
            return Failure(f"http_{status}", f"it returned a response with the status {status}")
        if not hasattr(response, "headers"):
            return Answer(response)
        media_type = media_type_of(response)
        chunks = body_of(response, declared_framing(media_type) is not None)
        if chunks is None or not self._keys.join:
            return Answer(response)
        result = await self._read(chunks, (), call, media_type)
        return _with_fields(result, {"status_code": status, "headers": response.headers})

    async def _read(self, chunks: Any, path: Path, call: Call, media_type: str = "") -> Result:
        if (habits := self._habits.get(path)) is None:
            habits = self._habits[path] = Habits(self._keys, are_nested=bool(path))
        framing = declared_framing(media_type)
        stream = Stream(habits, call.due_at, framing and framing())
        if trace := CURRENT.get():
            trace.watch(stream)
        if opener := opener_of(chunks):
            chunks = opener(chunks)
        if isinstance(chunks, AsyncIterable):
            await _drain_async(chunks, stream)
        else:
            await _drain(iter(chunks), stream)
        stream.close()
        return stream.result(call)


async def _drain_async(chunks: AsyncIterable[Any], stream: Stream) -> None:
    try:
        async for chunk in chunks:
            stream.add(chunk)
    finally:
        if close := getattr(chunks, "aclose", None):
            await close()


async def _drain(chunks: Iterator[Any], stream: Stream) -> None:
    """A thread cannot be cancelled, so it is told to stop reading, as a client that left would."""
    left = threading.Event()

    def read() -> None:
        try:
            for chunk in chunks:
                if left.is_set():
                    return
                stream.add(chunk)
        finally:
            # Or it would hold what it has opened until it is collected.
            if isinstance(chunks, Generator):
                chunks.close()

    try:
        await in_thread(read)
    finally:
        left.set()


def _stage_failure(value: Any) -> Failure | None:
    """Of a stage's output, or of a run's results, which hold one for each stage."""
    for stage, output in value.items() if isinstance(value, dict) else [(None, value)]:
        if isinstance(output, _STAGE_OUTPUTS):
            status = text_of(output.status)
            if status == "retry":
                return Failure.not_retried(stage, output.error)
            if status in ("fail", "failed"):
                return Failure("stage_failed", output.error or show(output.data), stage)
    return None


def _only_exceptions(value: Any) -> Failure | None:
    """As in `return None, error`, or from `gather` with `return_exceptions`."""
    error = None
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            if isinstance(member, BaseException):
                error = error or member
            elif type(member) not in _SCALARS or member:
                return None
    return None if error is None else Failure.of(error)


def _with_fields(result: Result, fields: Mapping[str, Any]) -> Result:
    """Paths into the object that held a stream lead on from its text."""
    if isinstance(result, Answer) and isinstance(output := result.output, str | bytes):
        if not isinstance(output, Joined):
            text = output if isinstance(output, str) else output.decode(errors="replace")
            result.output = Joined(text)
        text, own = str(result.output), vars(result.output)
        kept = {name: text if is_stream(one) else one for name, one in fields.items()}
        own.update({**kept, "text": text, **own})
    return result


def _find_iterators(
    value: Any, steps: tuple[Any, ...], objects: int, found: list[Any], seen: set[int]
) -> None:
    """`objects` counts those among the steps so far."""
    members: Any
    if isinstance(value, _MAPPINGS):
        members = value.items()
    elif isinstance(value, _LISTS):
        # An embedding is thousands of numbers, and a table thousands of rows.
        if not any(map(_may_hold_objects, value)):
            return
        members = fields_of(value).items() or enumerate(value)
    # What an object holds may be a connection, which can be iterated for ever.
    elif is_stream(value) or opener_of(value) or (not objects and is_lazy_iterable(value)):
        found.append((steps, value))
        return
    else:
        members, objects = _public_fields(value).items(), objects + 1
    for step, member in members if objects <= _MAX_OBJECTS and len(steps) < _MAX_DEPTH else ():
        if _may_hold_objects(member) and id(member) not in seen:
            if type(member) in (dict, list) or not is_stream(member):
                seen.add(id(member))
            _find_iterators(member, (*steps, step), objects, found, seen)


def _public_fields(value: Any) -> Mapping[str, Any]:
    """Only those that are stored, so that none of the target's code runs."""
    if isinstance(value, type | ModuleType):
        return {}
    if (stored := getattr(value, "__dict__", None)) is None:
        slots = getattr(value, "__slots__", ())
        stored = {name: getattr(value, name, None) for name in slots}
    return {name: member for name, member in stored.items() if not name.startswith("_")}


def _replaced(holder: Any, steps: tuple[Any, ...], new: Any) -> Any:
    """A copy, as the target may still be using what it returned."""
    if not steps:
        return new
    step, rest = steps[0], steps[1:]
    if isinstance(holder, tuple):
        if isinstance(step, str):
            return holder._replace(**{step: _replaced(getattr(holder, step), rest, new)})  # type: ignore[attr-defined]
        return tuple(_replaced(list(holder), steps, new))
    made: Any = dict(holder) if isinstance(holder, MappingProxyType) else copy.copy(holder)
    if isinstance(holder, (*_MAPPINGS, list, deque)):
        made[step] = _replaced(holder[step], rest, new)
    else:
        object.__setattr__(made, step, _replaced(getattr(holder, step), rest, new))
    return made
