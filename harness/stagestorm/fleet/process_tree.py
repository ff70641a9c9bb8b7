"""An actor's process with all that descends from it, treated as one, as a container would be."""

from contextlib import suppress

import psutil


class ProcessTree:
    """psutil notes when a process began, and will not signal a stranger that has its pid since."""

    def __init__(self, pid: int) -> None:
        self._root: psutil.Process | None = None
        self._frozen: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._root = psutil.Process(pid)

    def pause(self) -> bool:
        """Whether it was alive to be paused."""
        members = self._members()
        for process in members:
            with suppress(psutil.Error):
                process.suspend()
                self._frozen.append(process)
        return bool(members)

    def resume(self) -> None:
        while self._frozen:
            with suppress(psutil.Error):
                self._frozen.pop().resume()

    def kill(self) -> bool:
        """Whether it was alive to be killed."""
        # Frozen first, so that none of them answers a request with the news of another's death.
        alive = self.pause()
        for process in {*self._frozen, *self._members()}:
            with suppress(psutil.Error):
                process.kill()
        self._frozen.clear()
        return alive

    def resident_above(self, limit_bytes: float) -> int | None:
        """Its resident bytes, if they are more than the limit."""
        members = self._members()
        if sum(map(_resident_bytes, members)) <= limit_bytes:
            return None
        # A fork shares its parent's pages, which must count once. Telling them apart is slow.
        total = _resident_bytes(members[0]) + sum(map(_unshared_bytes, members[1:]))
        return total if total > limit_bytes else None

    def _members(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if (root := self._root) and root.is_running() and root.status() != psutil.STATUS_ZOMBIE:
                return [root, *root.children(recursive=True)]
        return []


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def _unshared_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.memory_full_info().uss)
    return _resident_bytes(process)
