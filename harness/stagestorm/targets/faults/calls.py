"""Puts faults into a function by swapping its code, not the name that it goes by.

Replacing `module.name` would miss `from module import name`, a bound method, a default argument
and a pipeline that was built on import. All of those hold the one function object.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from stagestorm.targets.faults.callee import Callee
from stagestorm.targets.faults.effects import Effect, faulted, faulted_blocking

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


@contextmanager
def faults_in(function: FunctionType, aimed: Sequence[tuple[Callee, Effect]]) -> Iterator[None]:
    code = function.__code__
    real = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    real.__kwdefaults__, real.__qualname__ = function.__kwdefaults__, function.__qualname__
    streams = inspect.isasyncgenfunction(real)
    is_async = streams or inspect.iscoroutinefunction(real)

    def hook(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        effects = [effect for callee, effect in aimed if callee.is_meant(first)]
        call = partial(real, *args, **kwargs)
        if not is_async:
            return faulted_blocking(effects, call)
        return faulted(effects, partial(_opened, call) if streams else call)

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
