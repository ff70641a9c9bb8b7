"""Turns what Python code returned into a result: reads its streams, and spots its failures."""

import copy
import gc
import threading
from collections import UserDict, deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterator, Mapping
from functools import lru_cache
from http.client import HTTPResponse
from inspect import isgeneratorfunction
from types import MappingProxyType
from typing import Any

from stageflow import StageOutput, StageResult

from stagestorm.plan.plain_data import SCALARS, is_stream, show, stored_attributes
from stagestorm.plan.target import StreamKeys
from stagestorm.targets.base import CURRENT, Answer, CallResult, Failure, TargetCall
from stagestorm.targets.body import media_type_of
from stagestorm.targets.calling import in_thread
from stagestorm.targets.streams.completion import if_completion
from stagestorm.targets.streams.framing import declared_framing
from stagestorm.targets.streams.joiner import Joined, StreamHistory, StreamJoiner
from stagestorm.targets.streams.layouts import fields_of, text_of

Path = tuple[str, ...]

_SCALARS = SCALARS | {bytes}
_MAPPINGS, _LISTS = (dict, MappingProxyType, UserDict), (list, tuple, deque)
_STAGE_OUTPUTS = (StageOutput, StageResult)
# False for scalars, and for most mappings of scalars. It is quick, since it reads no members.
_may_hold_objects = gc.is_tracked
# An object may lead to a client or a whole store, which is no part of the answer.
_MAX_OBJECTS, _MAX_DEPTH = 3, 32
_STATUS_KEYS = ("status_code", "status", "statusCode")
_RESPONSE_KEYS = {*_STATUS_KEYS, "headers", "error", "detail", "message"}
_RECORD_ATTRIBUTES = ("__len__", "__dataclass_fields__", "__fields__", "model_dump", "status_code")


class ReturnReader:
    """Each target has its own, because it learns how that target's streams end."""

    def __init__(self, keys: StreamKeys) -> None:
        self._keys = keys
        self._histories: dict[Path, StreamHistory] = {}

    async def result(self, value: Any, call: TargetCall) -> CallResult:
        """Raises BadReply if a stream fails."""
        kind: type = type(value)
        if kind in _SCALARS:
            return Answer(value)
        if isinstance(value, BaseException):
            return Failure.of(value)
        if (status := _status_of(value)) is not None:
            return await self._response(value, status, call)
        if kind is dict and not _may_hold_objects(value):
            return if_completion(value, call) or Answer(value)
        if failure := _stage_failure(value) or _only_exceptions(value):
            return failure
        if _opener_for(kind) or _is_lazy_iterable(kind):
            result = await self._read(value, (), call)
            return _with_fields(result, stored_attributes(value, private=False))
        if isinstance(value, AsyncIterable | Iterator):
            return await self._read(value, (), call)
        return if_completion(value, call) or await self.with_streams_read(value, call)

    async def with_streams_read(self, output: Any, call: TargetCall) -> CallResult:
        """The answer with each iterator in it replaced by what it gave. Raises BadReply."""
        found: list[tuple[tuple[Any, ...], Any]] = []
        _find_iterators(output, (), 0, found, set())
        answer = Answer(output)
        # One stage may pass on another's iterator.
        read: dict[int, CallResult] = {}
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

    async def _response(self, response: Any, status: int, call: TargetCall) -> CallResult:
        # A 4xx may be the right answer to a bad input, if the case says so.
        if status >= 500 or (status >= 400 and not call.checks(*_STATUS_KEYS)):
            return Failure(f"http_{status}", f"it returned a response with the status {status}")
        if not hasattr(response, "headers"):
            return Answer(response)
        headers = response.headers
        stated = headers.get("content-type") if hasattr(headers, "get") else None
        media_type = media_type_of(str(stated or ""))
        chunks = _body_of(response, declared_framing(media_type) is not None)
        if chunks is None or not self._keys.join:
            return Answer(response)
        result = await self._read(chunks, (), call, media_type)
        return _with_fields(result, {"status_code": status, "headers": headers})

    async def _read(
        self, chunks: Any, path: Path, call: TargetCall, media_type: str = ""
    ) -> CallResult:
        if (history := self._histories.get(path)) is None:
            history = self._histories[path] = StreamHistory(self._keys, are_nested=bool(path))
        framing = declared_framing(media_type)
        stream = StreamJoiner(history, call.due_at, framing and framing())
        if trace := CURRENT.get():
            trace.watch(stream)
        kind: type = type(chunks)
        if opener := _opener_for(kind):
            chunks = opener(chunks)
        if isinstance(chunks, AsyncIterable):
            await _drain_async(chunks, stream)
        else:
            await _drain(iter(chunks), stream)
        stream.close()
        return stream.result(call)


async def _drain_async(chunks: AsyncIterable[Any], stream: StreamJoiner) -> None:
    try:
        async for chunk in chunks:
            stream.add(chunk)
    finally:
        if close := getattr(chunks, "aclose", None):
            await close()


async def _drain(chunks: Iterator[Any], stream: StreamJoiner) -> None:
    """A thread cannot be cancelled, so it is told to stop reading, as a client that left would."""
    left = threading.Event()

    def read() -> None:
        try:
            for chunk in chunks:
                if left.is_set():
                    return
                stream.add(chunk)
        finally:
            # Otherwise it would hold what it has opened until it is collected.
            if isinstance(chunks, Generator):
                chunks.close()

    try:
        await in_thread(read)
    finally:
        left.set()


def _stage_failure(value: Any) -> Failure | None:
    """The failure in a stage's output, or in a mapping of stages to their outputs."""
    for stage, output in value.items() if isinstance(value, dict) else [(None, value)]:
        if isinstance(output, _STAGE_OUTPUTS):
            status = text_of(output.status)
            if status == "retry":
                return Failure.not_retried(stage, output.error)
            if status in ("fail", "failed"):
                return Failure("stage_failed", output.error or show(output.data), stage)
    return None


def _only_exceptions(value: Any) -> Failure | None:
    """The failure in `return None, error`, or in what `gather` gives with `return_exceptions`."""
    error = None
    if isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            if isinstance(member, BaseException):
                error = error or member
            elif type(member) not in _SCALARS or member:
                return None
    return None if error is None else Failure.of(error)


def _with_fields(result: CallResult, fields: Mapping[str, Any]) -> CallResult:
    """Copies the fields of a stream's wrapper onto its text, so that paths still reach them."""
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
    """Adds each iterator and its path to `found`. `objects` counts the objects on that path."""
    members: Any
    kind: type = type(value)
    if isinstance(value, _MAPPINGS):
        members = value.items()
    elif isinstance(value, _LISTS):
        # An embedding is thousands of numbers, and a table thousands of rows.
        if not any(map(_may_hold_objects, value)):
            return
        members = fields_of(value).items() or enumerate(value)
    # What an object holds may be a connection, which can be iterated for ever.
    elif is_stream(value) or _opener_for(kind) or (not objects and _is_lazy_iterable(kind)):
        found.append((steps, value))
        return
    else:
        members, objects = stored_attributes(value, private=False).items(), objects + 1
    for step, member in members if objects <= _MAX_OBJECTS and len(steps) < _MAX_DEPTH else ():
        if _may_hold_objects(member) and id(member) not in seen:
            if type(member) in (dict, list) or not is_stream(member):
                seen.add(id(member))
            _find_iterators(member, (*steps, step), objects, found, seen)


def _replaced(holder: Any, steps: tuple[Any, ...], new: Any) -> Any:
    """A copy with `new` at the path, since the target may still be using what it returned."""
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


def _status_of(value: Any) -> int | None:
    """The status, if the value is a response of a web framework, an HTTP client or Lambda."""
    if isinstance(value, dict):
        status = value.get("statusCode") or value.get("status_code")
        # Beside anything else, the status may be what the app was asked about.
        if status is None or not ("body" in value or value.keys() <= _RESPONSE_KEYS):
            return None
    elif isinstance(value, tuple):
        # Flask's way. A number beside any other value may be a count of tokens.
        body, status, *_ = *value, None, None
        if not (hasattr(body, "status_code") or (isinstance(body, dict) and "error" in body)):
            return None
    elif (status := getattr(value, "status_code", None)) is None and hasattr(value, "headers"):
        status = getattr(value, "status", None)
    if not isinstance(status, int) or not 100 <= status < 600:
        return None
    # An app's own answer may have a status too, and is then searched for streams like any other.
    return int(status) if status >= 400 or hasattr(value, "headers") else None


def _body_of(response: Any, is_event_stream: bool) -> Any:
    """The chunks of a body that is yet to be made or fetched. None if the response is whole."""
    # Starlette's, Django's and Flask's, in that order.
    for name in ("body_iterator", "streaming_content", "response"):
        if isinstance(chunks := getattr(response, name, None), AsyncIterable | Iterator):
            return chunks
    if not is_event_stream:
        return None
    # Those of httpx, requests, urllib and aiohttp.
    if hasattr(response, "aiter_bytes"):
        is_async = isinstance(response.stream, AsyncIterable)
        return response.aiter_bytes() if is_async else response.iter_bytes()
    if hasattr(response, "iter_content"):
        return response.iter_content(None)
    if isinstance(response, HTTPResponse):
        return iter(response.read1, b"")
    content: Any = getattr(response, "content", None)
    if not hasattr(content, "iter_any"):
        return None
    return _already_read(response) if content.at_eof() else content.iter_any()


async def _already_read(response: Any) -> AsyncIterator[str]:
    yield await response.text()


@lru_cache(1024)
def _opener_for(kind: type) -> Callable[[Any], Any] | None:
    """The function that gets the chunks from an SDK's wrapper. None for any other type."""
    # The `stream` methods of OpenAI and Anthropic send nothing until this is entered.
    if kind.__name__.endswith("StreamManager") and {"__enter__", "__aenter__"} & {*dir(kind)}:
        return _entered_async if hasattr(kind, "__aenter__") else _entered
    # The Agents SDK's result.
    if kind.__name__ == "RunResultStreaming":
        return lambda result: result.stream_events()
    # LlamaIndex's chat response, whose own thread is reading the iterator that it stores.
    if isinstance(getattr(kind, "response_gen", None), property):
        return lambda it: (
            it.async_response_gen() if getattr(it, "achat_stream", None) else it.response_gen
        )
    if "response_gen" in getattr(kind, "__dataclass_fields__", ()):
        return lambda response: response.response_gen or ()
    return None


@lru_cache(1024)
def _is_lazy_iterable(kind: type) -> bool:
    """Whether it is an app's own stream class: iterable, but not an iterator or a record."""
    if not set(dir(kind)).isdisjoint(_RECORD_ATTRIBUTES):
        return False
    return hasattr(kind, "__aiter__") or isgeneratorfunction(getattr(kind, "__iter__", None))


def _entered(manager: Any) -> Iterator[Any]:
    with manager as chunks:
        yield from chunks


async def _entered_async(manager: Any) -> AsyncIterator[Any]:
    async with manager as chunks:
        async for chunk in chunks:
            yield chunk
