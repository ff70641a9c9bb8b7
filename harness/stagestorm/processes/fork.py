"""Forks a process that has done its slow imports, so that the child starts at once."""

import os
import socket
import stat
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path


def run_in_fork(main: Callable[[], None], log: Path) -> None:
    """Runs `main` in a child that leads its own session, and waits until that child has ended."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    try:
        os.setsid()
        # These are Ray's connections, which the outbound guard would take for the target's.
        disconnect(_network_sockets())
        with log.open("ab") as output:
            for descriptor in (1, 2):
                os.dup2(output.fileno(), descriptor)
        # A fork reseeds Python's random generator, but not NumPy's.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        main()
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(0)


def disconnect(descriptors: Iterable[int]) -> None:
    """Points inherited descriptors at /dev/null. Closing them would free numbers still in use."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in descriptors:
        os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


def _network_sockets() -> Iterator[int]:
    for entry in list(os.scandir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(entry.stat().st_mode):
                with socket.socket(fileno=os.dup(int(entry.name))) as inherited:
                    if inherited.family != socket.AF_UNIX:
                        yield int(entry.name)
