"""Finds the function that a fault's `call` names, and intercepts it by swapping its code.

Replacing `module.name` would miss `from module import name`, a bound method, a default argument
and a pipeline that was built on import. All of those hold the one function object.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from stagestorm.targets.references import BadCode, resolve

# Faults wait by calling these modules, so a fault on one of their functions would recurse.
_RESERVED_MODULES = ("asyncio", "concurrent", "threading")

# The new code is of the same kind as the old, which callers may ask `inspect` about. It runs with
# the user's globals, so it reaches the faults through a constant that is swapped in for "hook".
_PLAIN = "return {call}"
_COROUTINE = "return await {call}"
_GENERATOR = "return (yield from {call})"
_ASYNC_GENERATOR = """inner = await {call}
        try:
            item = await inner.asend(None)
            while True:
                try:
                    sent = yield item
                except GeneratorExit:
                    raise
                except BaseException as error:
                    item = await inner.athrow(error)
                else:
                    item = await inner.asend(sent)
        except StopAsyncIteration:
            return
        finally:
            await inner.aclose()"""
# A function takes only code with as many free variables as its closure has cells.
_SOURCE = """
def outer({cells}):
    {define} stand_in(*args, **kwargs):
        if False: [{cells}]
        {body}
"""


class Callee(NamedTuple):
    function: FunctionType
    applies_to: Callable[[Any], bool]
    """Takes a call's first argument, since other objects and classes share a method's code."""


def find_callee(reference: str, search_paths: Sequence[str]) -> Callee:
    """Raises BadCode."""
    named = resolve(reference, search_paths)
    if isinstance(named, type):
        raise BadCode(f"{reference} is a class. Name one of its methods.")
    if callable(named) and _innermost(named) is None and _innermost(type(named).__call__):
        named = named.__call__
    if (function := _innermost(named)) is None:
        raise BadCode(
            f"{reference} is a {type(named).__name__}, not a function written in Python. "
            "Name the function of yours that uses it."
        )
    if str(function.__module__).partition(".")[0] in _RESERVED_MODULES:
        raise BadCode(f"Stagestorm itself runs on {reference}. Name a function that calls it.")
    if inspect.ismethod(named):
        bound = named.__self__
        if isinstance(bound, type):
            return Callee(
                function, lambda first: isinstance(first, type) and bound in first.__mro__
            )
        return Callee(function, lambda first: first is bound)
    holder, _, name = reference.rpartition(".")
    if ":" not in name and isinstance(kind := resolve(holder, search_paths), type):
        is_static = isinstance(inspect.getattr_static(kind, name, None), staticmethod)
        return Callee(function, lambda first: is_static or kind in type(first).__mro__)
    return Callee(function, lambda first: True)


def _innermost(named: Any) -> FunctionType | None:
    """The function under its decorators, so that a fault tests a retry or a cache among them."""
    found, seen = None, set()
    while named is not None and id(named) not in seen:
        seen.add(id(named))
        named = named.__func__ if inspect.ismethod(named) else named
        found = named if type(named) is FunctionType else found
        named = getattr(named, "__wrapped__", None)
    return found


Interceptor = Callable[[Any, Callable[[], Any]], Any]
"""Takes a call's first argument and a function that makes the call, and returns its result."""


@contextmanager
def intercepted(
    function: FunctionType, if_async: Interceptor, if_blocking: Interceptor
) -> Iterator[None]:
    code = function.__code__
    real = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    real.__kwdefaults__, real.__qualname__ = function.__kwdefaults__, function.__qualname__
    streams = inspect.isasyncgenfunction(real)
    is_async = streams or inspect.iscoroutinefunction(real)

    def hook(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        call = partial(real, *args, **kwargs)
        if not is_async:
            return if_blocking(first, call)
        return if_async(first, partial(_opened, call) if streams else call)

    if is_async:
        define, body = "async def", _ASYNC_GENERATOR if streams else _COROUTINE
    else:
        define, body = "def", _GENERATOR if inspect.isgeneratorfunction(real) else _PLAIN
    vars(function).setdefault("__signature__", inspect.signature(function))
    function.__code__ = _stand_in(code, define, body, hook)
    try:
        yield
    finally:
        function.__code__ = code


async def _opened(stream: Callable[[], Any]) -> Any:
    return stream()


def _stand_in(old: CodeType, define: str, body: str, hook: Callable[..., Any]) -> CodeType:
    source = _SOURCE.format(
        cells=", ".join(f"cell_{index}" for index in range(len(old.co_freevars))),
        define=define,
        body=body.format(call='"hook".__call__(args, kwargs)'),
    )
    code = compile(source, "<stage fault>", "exec")
    while code.co_name != "stand_in":
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    constants = tuple(hook if constant == "hook" else constant for constant in code.co_consts)
    return code.replace(co_consts=constants, co_name=old.co_name, co_qualname=old.co_qualname)
