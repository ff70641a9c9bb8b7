"""Finds the line of the user's code that a connection is made for."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, takewhile
from types import FrameType
from typing import Any

# Not with pathlib, which every child process would then have to import.
_HERE = os.path.dirname(__file__) + os.sep  # noqa: PTH120
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep  # noqa: PTH120
_PYTHONS = tuple(os.path.dirname(file) + os.sep for file in (os.__file__, sys.executable or "."))  # noqa: PTH120


def calling_line(host: str) -> str | None:
    """As `/app/agent.py:12`. Failing that, the line of the library that began the call."""
    stack = _theirs(_stack())
    for frames in chain([_theirs(_stack(only_the_task=True))], _tasks_waiting_for(host), [stack]):
        for frame in frames:
            if not _is_installed(frame.f_code.co_filename):
                return _line(frame)
    return _line(stack[-1]) if stack else None


def _is_installed(file: str) -> bool:
    return "-packages/" in file or any(
        file.startswith(f"{p}/") and _has_packages(p) for p in sys.path
    )


@cache
def _has_packages(folder: str) -> bool:
    """As one that `pip install --target` has filled."""
    with suppress(OSError):
        return any(name.endswith(".dist-info") for name in os.listdir(folder))  # noqa: PTH208
    return False


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _stack(*, only_the_task: bool = False) -> Iterator[FrameType]:
    """Outside the running task, if there is one, is only the line that started the event loop."""
    outside = None
    with suppress(KeyError, RuntimeError, AttributeError):
        if only_the_task:
            outside = sys.modules["asyncio"].current_task().get_coro().cr_frame.f_back
    frame: FrameType | None = sys._getframe()
    while frame and frame is not outside:
        yield frame
        frame = frame.f_back


def _theirs(frames: Iterator[FrameType]) -> list[FrameType]:
    """Innermost first, without Python's own, and only as far out as Stagestorm's call to them."""

    def is_theirs(frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if file.startswith(("<", _HERE)):
            return False
        return _is_installed(file) or not file.startswith(_PYTHONS)

    return list(
        takewhile(lambda f: not f.f_code.co_filename.startswith(_OURS), filter(is_theirs, frames))
    )


def _tasks_waiting_for(host: str) -> Iterator[list[FrameType]]:
    """aiohttp and AnyIO connect in a task of their own, and a task does not know who awaits it."""
    tasks: set[Any] = set()
    with suppress(KeyError, RuntimeError):
        tasks = sys.modules["asyncio"].all_tasks()
    for task in tasks:
        frames = list(_awaited(task.get_coro()))[::-1]
        if any(type(v) is str and v == host for frame in frames for v in frame.f_locals.values()):
            yield _theirs(iter(frames))


def _awaited(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
