"""Objects that hold a stream without being one: responses, and the wrappers of some SDKs."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from functools import lru_cache
from http.client import HTTPResponse
from inspect import isgeneratorfunction
from typing import Any

STATUS_KEYS = ("status_code", "status", "statusCode")
_OF_REPLIES = {*STATUS_KEYS, "headers", "error", "detail", "message"}
_OF_RECORDS = ("__len__", "__dataclass_fields__", "__fields__", "model_dump", "status_code")


def status_of(value: Any) -> int | None:
    """If it is a web framework's response, an HTTP client's or a Lambda handler's."""
    if isinstance(value, dict):
        status = value.get("statusCode") or value.get("status_code")
        # Beside anything else, the status may be what the app was asked about.
        if status is None or not ("body" in value or value.keys() <= _OF_REPLIES):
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


def media_type_of(response: Any) -> str:
    stated = response.headers.get("content-type") if hasattr(response.headers, "get") else None
    return str(stated or "").partition(";")[0].strip().lower()


def body_of(response: Any, is_of_events: bool) -> Any:
    """The chunks of a body that is yet to be made or fetched. None if the response is whole."""
    # Starlette's, Django's and Flask's, in that order.
    for name in ("body_iterator", "streaming_content", "response"):
        if isinstance(chunks := getattr(response, name, None), AsyncIterable | Iterator):
            return chunks
    if not is_of_events:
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


def opener_of(value: Any) -> Callable[[Any], Any] | None:
    """What gives the chunks of an SDK's wrapper. None for any other value."""
    kind: Any = type(value)
    return _opener_of_type(kind)


@lru_cache(1024)
def _opener_of_type(kind: type) -> Callable[[Any], Any] | None:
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


def is_lazy_iterable(value: Any) -> bool:
    """An app's own stream class, which is iterated but is neither an iterator nor a record."""
    kind: Any = type(value)
    return _is_lazy_type(kind)


@lru_cache(1024)
def _is_lazy_type(kind: type) -> bool:
    if not set(dir(kind)).isdisjoint(_OF_RECORDS):
        return False
    return hasattr(kind, "__aiter__") or isgeneratorfunction(getattr(kind, "__iter__", None))


def _entered(manager: Any) -> Iterator[Any]:
    with manager as chunks:
        yield from chunks


async def _entered_async(manager: Any) -> AsyncIterator[Any]:
    async with manager as chunks:
        async for chunk in chunks:
            yield chunk
