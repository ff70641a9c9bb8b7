"""Finding and ending all that one child process has started, and nothing else."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

MARK_VARIABLE = "STAGESTORM_MARK"
_KILL_ROUNDS = 50


@dataclass(frozen=True)
class Family:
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
        """As `members` decides it, with no search of every process."""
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
        """Ask every member to stop, and kill those still there after `grace_s`."""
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
            for process in members:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)

    def _session(self) -> int | None:
        """The session's id, unless the leader's pid has since gone to a stranger."""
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
