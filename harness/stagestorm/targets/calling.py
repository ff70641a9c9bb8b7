"""Calls a user's function, async or not, without letting it hold up other requests."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

MAX_THREADS = 4096

# Threads are made as they are needed. asyncio's own pool has about as many as there are cores,
# and would queue requests behind a limit that the target does not have in production.
_THREADS = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="stagestorm")


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


async def in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = partial(contextvars.copy_context().run, _for_a_future, function, args, kwargs)
    return await asyncio.get_running_loop().run_in_executor(_THREADS, call)


def _for_a_future(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:
        # An asyncio future refuses this exception, and would then never finish.
        raise RuntimeError("the function raised StopIteration") from error


def as_async(function: Callable[..., Any]) -> Callable[..., Any]:
    """A coroutine function with the same result. A blocking one gets a thread for each call."""
    if inspect.iscoroutinefunction(function):
        return function
    on_loop = is_async(function)

    async def call(*args: Any, **kwargs: Any) -> Any:
        value = function(*args, **kwargs) if on_loop else await in_thread(function, *args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    return call


def parameters_of(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in parameters_of(function)


def mismatch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str | None:
    """Why the function cannot be called with these arguments, if it cannot."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None
