"""A child process with everything that it has started: finding, pausing, weighing and ending it."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

MARK_VARIABLE = "STAGESTORM_MARK"
_KILL_ROUNDS = 50


@dataclass(frozen=True)
class ProcessTree:
    """A child that leads a session of its own, with a random mark in its environment.

    No single test finds every member. An orphan has lost its parent, a daemon has left the
    session too, and a process that sets its title overwrites its environment. So a member is
    whatever is in the session or carries the mark, and all that descends from those.
    """

    leader_pid: int
    born_at: float
    mark: str

    def members(self) -> list[psutil.Process]:
        found: set[psutil.Process] = set()
        session = self._session()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process not in found and self._is_member(process, session):
                    found.update([process, *process.children(recursive=True)])
        return [process for process in found if is_alive(process)]

    def includes(self, process: psutil.Process) -> bool:
        """Whether it is among the `members`, without examining every process."""
        session, ancestor = self._session(), process
        with suppress(psutil.Error):
            while ancestor.create_time() >= self.born_at - 1:
                with suppress(psutil.Error, OSError):
                    if self._is_member(ancestor, session):
                        return True
                if not (parent := ancestor.parent()):
                    break
                ancestor = parent
        return False

    def end(self, grace_s: float) -> None:
        """Asks every member to stop, and kills those still there after `grace_s`."""
        members = self.members()
        if grace_s:
            for process in members:
                with suppress(psutil.Error):
                    process.terminate()
                    process.resume()
            deadline = time.monotonic() + grace_s
            while time.monotonic() < deadline and any(map(is_alive, members)):
                time.sleep(0.02)
        # A member may fork between the search and the kill, so search again until none is left.
        for _ in range(_KILL_ROUNDS):
            members = list({*filter(is_alive, members), *self.members()})
            if not members:
                return
            _kill(members)
            time.sleep(0.02)

    def pause(self) -> list[psutil.Process]:
        """Stops the leader and its descendants, and returns them: none if the leader is dead."""
        processes = self._leader_and_descendants()
        for process in processes:
            with suppress(psutil.Error):
                process.suspend()
        return processes

    def crash(self) -> bool:
        """Kills the leader and its descendants at once. False if the leader was already dead."""
        # They are paused first, or one could answer a request with an error about another's death.
        paused = self.pause()
        _kill({*paused, *self._leader_and_descendants()})
        return bool(paused)

    def resident_above(self, limit_bytes: float) -> int | None:
        """The resident bytes of the leader and its descendants, if they exceed the limit."""
        processes = self._leader_and_descendants()
        if sum(map(_resident_bytes, processes)) <= limit_bytes:
            return None
        # A fork shares its parent's pages, which must count once. Telling them apart is slow.
        total = _resident_bytes(processes[0]) + sum(map(_unshared_bytes, processes[1:]))
        return total if total > limit_bytes else None

    def _leader_and_descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._session() and is_alive(leader := psutil.Process(self.leader_pid)):
                return [leader, *leader.children(recursive=True)]
        return []

    def _session(self) -> int | None:
        """The session's id, unless another process has since been given the leader's pid."""
        with suppress(psutil.Error):
            if abs(psutil.Process(self.leader_pid).create_time() - self.born_at) > 1:
                return None
        return self.leader_pid

    def _is_member(self, process: psutil.Process, session: int | None) -> bool:
        if process.create_time() < self.born_at - 1:
            return False
        return (
            session in (process.pid, os.getsid(process.pid))
            or process.environ().get(MARK_VARIABLE) == self.mark
        )


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def _unshared_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.memory_full_info().uss)
    return _resident_bytes(process)
