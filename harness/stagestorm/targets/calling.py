"""Calls the user's code: functions, which must not hold up other requests, and factories."""

import asyncio
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    contextmanager,
)
from contextvars import copy_context
from typing import Any

from stagestorm.errors import KeyPath, Problem, SetupError, suggest
from stagestorm.targets.references import BadCode, describe

MAX_THREADS = 4096
ARGS = ("target", "args")

_REFERENCE = re.compile(r".+:[^\W\d][\w.]*")
_DOTTED = re.compile(r"[^\W\d]\w*(\.\w+)+")
# Entering one of these would acquire it, and the target could then never do so.
_LOCKS = (
    *(asyncio.Lock, asyncio.Semaphore, asyncio.Condition, threading.Semaphore),
    *(threading.Condition, type(threading.Lock()), type(threading.RLock())),
)

# Threads are made as they are needed. asyncio's own pool has about as many as there are cores,
# and would queue requests behind a limit that the target does not have in production.
_THREADS = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="stagestorm")


def is_async(function: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


async def in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def call() -> Any:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:
            # An asyncio future refuses this exception, and would then never finish.
            raise RuntimeError("the function raised StopIteration") from error

    return await asyncio.get_running_loop().run_in_executor(_THREADS, copy_context().run, call)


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


@contextmanager
def blame(key: KeyPath, what: str = "it does not build") -> Iterator[None]:
    """Reports whatever is raised inside as a problem with that key of the plan."""
    try:
        yield
    except SetupError:
        raise
    except BadCode as error:
        raise SetupError(Problem(str(error), key)) from error
    except (Exception, SystemExit) as error:
        raise SetupError(Problem(f"{what}: {describe(error)}", key)) from error


def named_factories(args: Any, key: KeyPath = ARGS) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Each `{factory: …}` among these arguments, however deep. They need not be valid."""
    if isinstance(args, dict | list):
        for step, value in args.items() if isinstance(args, dict) else enumerate(args):
            if not _names_a_factory(value):
                yield from named_factories(value, (*key, step))
            else:
                yield (*key, step), value
                yield from named_factories(value.get("args"), (*key, step, "args"))


def _names_a_factory(value: Any) -> bool:
    """A typo such as `app.connect` counts, so that it is reported. `{factory: Berlin}` is data."""
    if not (isinstance(value, dict) and isinstance(name := value.get("factory"), str)):
        return False
    return bool(_REFERENCE.fullmatch(name) or _DOTTED.fullmatch(name) or "args" in value)


def check_named(named: Mapping[str, Any], factory: Any) -> None:
    """Checks a `{factory: …}` as far as possible without calling it. Raises BadCode."""
    if stray := [key for key in named if key not in ("factory", "args")]:
        raise BadCode(f"'{stray[0]}' is beside it. Put the factory's arguments under args.")
    if not isinstance(args := named.get("args", {}), dict):
        raise BadCode("its args must be a mapping of names to values.")
    if callable(factory):
        _check_arguments(factory, args, "its args")
    elif args:
        raise BadCode(f"it is a {type(factory).__name__}, so it cannot take args.")


def _check_arguments(factory: Any, args: Mapping[str, Any], called_with: str) -> None:
    if not (reason := mismatch(factory, **args)):
        return
    parameters = inspect.signature(factory).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if not takes_any and (unknown := next((n for n in args if n not in parameters), None)):
        raise BadCode(f"its factory has no argument '{unknown}'. {suggest(unknown, parameters)}")
    raise BadCode(f"its factory is called with {called_with}, but: {reason}.")


class Factories:
    """Calls a plan's factories. `stack` closes what they open, in reverse order."""

    def __init__(self, code: Mapping[KeyPath, Any], stack: AsyncExitStack) -> None:
        self._code = code
        self._stack = stack

    async def call(self, factory: Any, args: Mapping[str, Any], key: KeyPath = ARGS) -> Any:
        """`key` is where the arguments are in the plan."""
        _check_arguments(factory, args, "target.args")
        args = await self.arguments(args, key)
        try:
            made = factory(**args)
        except RuntimeError as error:
            # Some factories need a running loop, and some start their own. Only trying tells which.
            if "running event loop" not in str(error) and "already running" not in str(error):
                raise
            made = await asyncio.to_thread(factory, **args)
        return await self._entered(await made if inspect.isawaitable(made) else made)

    async def arguments(self, args: Mapping[str, Any], key: KeyPath = ARGS) -> dict[str, Any]:
        return {name: await self._value(value, (*key, name)) for name, value in args.items()}

    async def _value(self, value: Any, key: KeyPath) -> Any:
        if (own_key := (*key, "factory")) in self._code:
            if not callable(factory := self._code[own_key]):
                return factory
            with blame(own_key):
                return await self.call(factory, value.get("args", {}), (*key, "args"))
        if isinstance(value, list):
            return [await self._value(item, (*key, index)) for index, item in enumerate(value)]
        return await self.arguments(value, key) if isinstance(value, dict) else value

    async def _entered(self, made: Any) -> Any:
        if isinstance(made, _LOCKS):
            return made
        if isinstance(made, AbstractAsyncContextManager):
            entered = await self._stack.enter_async_context(made)
        elif isinstance(made, AbstractContextManager):
            entered = self._stack.enter_context(made)
        else:
            return made
        # A client's own __enter__ need not return the client.
        return made if entered is None and type(made).__module__ != "contextlib" else entered
