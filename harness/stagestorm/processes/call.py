"""Calls one function in a new process, to keep the user's code out of the coordinator."""

import os
import pickle
import sys
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from stagestorm.errors import SetupError
from stagestorm.processes.supervisor import Supervisor, log_tail, python_module

T = TypeVar("T")


class NoAnswer(Exception):
    """The process died or ran out of time. The text completes a sentence such as "The process"."""


async def call_in_subprocess(
    supervisor: Supervisor,
    name: str,
    function: Callable[..., T],
    *args: Any,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
) -> T:
    """Returns `function(*args)`, and passes on its SetupError. Raises NoAnswer.

    The process logs to `NAME.log`, and has `env` added to its environment.
    """
    # In files, since arguments may hold secrets and a command line is public.
    call = supervisor.scratch / f"{name}-{uuid.uuid4().hex}.call"
    call.write_bytes(pickle.dumps((function, args)))
    command, env = python_module(__name__, str(call)), {**os.environ, **(env or {})}
    async with supervisor.start(name, command, env=env, grace_s=0) as child:
        ended = await child.wait(timeout_s)
    try:
        result: T | SetupError = pickle.loads(call.with_suffix(".result").read_bytes())
    except (OSError, EOFError, pickle.UnpicklingError):
        what = child.how_it_ended() if ended else f"was not done after {timeout_s:g}s"
        raise NoAnswer(f"{what}.{log_tail(child.log)}") from None
    if isinstance(result, SetupError):
        raise result
    return result


def _main(call: Path) -> NoReturn:
    function, args = pickle.loads(call.read_bytes())
    try:
        result = function(*args)
    except SetupError as error:
        result = SetupError(*error.problems)
    call.with_suffix(".result").write_bytes(pickle.dumps(result))
    os._exit(0)  # Without waiting for threads that the user's module may have started.


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
