"""Runs the plan's check in Python, and counts the CPU time that checks take."""

import ast
import inspect
import textwrap
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any

from stagestorm.targets.calling import as_async, is_async, takes
from stagestorm.targets.references import describe
from stagestorm.worker.direct import CHECKING

_RESOLUTION_S = 0.001
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class CheckClock:
    """Counts the CPU time that checking answers takes from an actor.

    Checks share the target's process, so a costly one delays the requests that are in flight.
    That delay is the harness's, and must not fail the target.
    """

    def __init__(self, history_s: float) -> None:
        self._history_s = history_s
        self._spent_s = 0.0
        self._readings: list[tuple[float, float]] = [(0.0, 0.0)]

    @contextmanager
    def running(self) -> Iterator[None]:
        started_s = time.thread_time()
        try:
            yield
        finally:
            self._add(time.thread_time() - started_s)

    def timing(self, check: Callable[..., Any]) -> Callable[..., Any]:
        """Times the check. Other work during its awaits counts too, which favours inconclusive."""

        async def on_the_loop(*args: Any, **kwargs: Any) -> Any:
            with self.running():
                return await check(*args, **kwargs)

        return wraps(check)(on_the_loop) if is_async(check) else self.running()(check)

    def spent_since(self, moment_at: float) -> float:
        readings = self._readings
        index = max(0, bisect_right(readings, (moment_at, self._spent_s)) - 1)
        return self._spent_s - readings[index][1]

    def _add(self, spent_s: float) -> None:
        self._spent_s += spent_s
        now, readings = time.monotonic(), self._readings
        if now - readings[-1][0] >= _RESOLUTION_S:
            readings.append((now, self._spent_s))
            if now - readings[len(readings) // 2][0] > self._history_s:
                self._readings = readings[len(readings) // 2 :]


class PythonCheck:
    def __init__(self, function: Callable[..., Any], clock: CheckClock) -> None:
        self._function = as_async(clock.timing(function))
        self._takes_metadata = takes(function, "metadata")
        self._none_passes = _none_means_pass(function)

    async def complaint(self, input: Any, output: Any, metadata: dict[str, Any]) -> str | None:
        """Why the check fails the answer, or None if it passes. Raises if it gives no verdict."""
        extra = {"metadata": metadata} if self._takes_metadata else {}
        checking = CHECKING.set(True)
        try:
            verdict = await self._function(input, output, **extra)
        except AssertionError as error:
            return describe(error)
        finally:
            # A coroutine that is collected unfinished is closed in another context.
            with suppress(ValueError):
                CHECKING.reset(checking)
        if verdict is None and self._none_passes:
            return None
        if isinstance(verdict, str):
            return verdict or "it returned an empty text"
        if type(verdict).__name__ != "bool":
            raise TypeError(f"the check returned {verdict!r:.60}, not True or False")
        return None if verdict else "it returned False"


def _none_means_pass(check: Callable[..., Any]) -> bool:
    """Whether this check has passed an answer when it returns None.

    It has if it is made of asserts, or returns only complaints. But `return re.search(…)` and
    `if good: return True` give None for a wrong answer, and if every answer is wrong they give
    nothing else. So only the source can tell the two apart.
    """
    while isinstance(check, partial):
        check = check.func
    try:
        source = inspect.getsource(check if inspect.isroutine(check) else type(check).__call__)
        definition = ast.parse(textwrap.dedent(source)).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(definition, _FUNCTIONS):
        return False
    returned = list(_returned(definition))
    complains = any(ast.unparse(value) != "None" for value in returned)
    # A check that has no way to fail has most likely lost its `return`.
    can_fail = complains or any(map(_raises, ast.walk(definition)))
    return can_fail and all(map(_never_approves, returned))


def _raises(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return "assert" in ast.unparse(node.func).lower()
    return isinstance(node, ast.Assert | ast.Raise)


def _returned(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Return) and child.value:
            yield child.value
        elif not isinstance(child, _FUNCTIONS):
            yield from _returned(child)


def _never_approves(value: ast.expr) -> bool:
    if isinstance(value, ast.IfExp):
        return _never_approves(value.body) and _never_approves(value.orelse)
    if isinstance(value, ast.Constant):
        return value.value is not True
    return isinstance(value, ast.JoinedStr)
