"""A process that has done its slow imports, and forks a new one whenever it is asked.

It never runs the user's code itself, so each fork starts as clean as a new process would.
"""

import gc
import json
import os
import socket
import stat
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from stagestorm.processes.tree import MARK_VARIABLE, is_alive

_ANSWER_TIMEOUT_S = 30.0


class Forked:
    """As much of a Popen as can be had for another process's child."""

    returncode = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        return None if is_alive(self._process) else 0

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)


class Nursery:
    """The coordinator's end. It belongs to no event loop, as it outlives the run's."""

    def __init__(self, address: Path) -> None:
        self.address = address
        self._connection: socket.socket | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(address))
        self._listener.listen()
        self._listener.setblocking(False)

    async def is_open(self) -> bool:
        """Whether its process has connected, and is still there."""
        with suppress(BlockingIOError):
            self._connection = self._connection or self._listener.accept()[0]
        if self._connection is None:
            return False
        self._connection.setblocking(False)
        with suppress(ConnectionError):
            try:
                self._connection.recv(1)
            except BlockingIOError:
                return True
        return False

    def fork(self, argument: str, log: Path, mark: str) -> Forked:
        """Raises OSError."""
        assert self._connection
        log.touch()
        self._connection.settimeout(_ANSWER_TIMEOUT_S)
        self._connection.sendall(f"{json.dumps([argument, str(log), mark])}\n".encode())
        with self._connection.makefile() as answers:
            if not (pid := answers.readline()):
                raise OSError("the warm process that it is forked from has died")
        return Forked(int(pid))

    def close(self) -> None:
        self._listener.close()
        if self._connection:
            self._connection.close()


def nurse(address: str, main: Callable[[str], None]) -> None:
    """The process's end: runs `main` in a new fork for each order, until the coordinator goes."""
    gc.freeze()  # Or a fork's first collection would copy every page.
    living: list[int] = []
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        with connection.makefile() as orders:
            for order in orders:
                # Only now, so that the coordinator has had time to look at those that have ended.
                living = [pid for pid in living if not os.waitpid(pid, os.WNOHANG)[0]]
                if not (pid := os.fork()):
                    os.close(connection.detach())
                    _live(main, *json.loads(order))
                living.append(pid)
                connection.sendall(f"{pid}\n".encode())


def _drop_connections() -> None:
    """Those of Ray's, which would pass for the target's own. Their numbers stay taken."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for entry in list(os.scandir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(entry.stat().st_mode):
                with socket.socket(fileno=os.dup(int(entry.name))) as inherited:
                    if inherited.family != socket.AF_UNIX:
                        os.dup2(nothing, int(entry.name), inheritable=False)
    os.close(nothing)


def _live(main: Callable[[str], None], argument: str, log: str, mark: str) -> NoReturn:
    try:
        os.setsid()
        os.environ[MARK_VARIABLE] = mark
        _drop_connections()
        with Path(log).open("ab") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)
        # Python's own generator is seeded anew by a fork, but NumPy's is not.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        main(argument)
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(0)
