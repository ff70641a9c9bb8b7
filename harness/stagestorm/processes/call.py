"""A process that runs some of the user's code, leaves one answer, and ends."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from stagestorm.processes.supervisor import Supervisor, log_tail, python_module


class NoAnswer(Exception):
    """Its text says what became of the process, and reads on from a name for it."""


async def errand(
    supervisor: Supervisor,
    name: str,
    module: str,
    *args: str,
    answer: Any,
    timeout_s: float,
    env: Mapping[str, str] | None = None,
) -> Any:
    """Runs `module` with `args` and then the file to `reply` to. `answer` is the reply's type."""
    answered = supervisor.scratch / f"{name}-{uuid.uuid4().hex}.json"
    command = python_module(module, *args, str(answered))
    async with supervisor.start(
        name, command, env={**os.environ, **(env or {})}, grace_s=0
    ) as child:
        ended = await child.wait(timeout_s)
    try:
        return msgspec.json.decode(answered.read_bytes(), type=answer)
    except (OSError, msgspec.DecodeError):
        what = child.how_it_ended() if ended else f"was not done after {timeout_s:g}s"
        raise NoAnswer(f"{what}.{log_tail(child.log)}") from None


def reply(answered: str, answer: object) -> NoReturn:
    Path(answered).write_bytes(msgspec.json.encode(answer))
    os._exit(0)  # Without waiting for threads that the user's module may have started.
