"""Helpers for tests that start real processes."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def command_of(process):
    """Empty if it has ended since it was listed."""
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def favour_session(process):
    """If it leads a session, gives that nine times another's share of a busy CPU.

    This needs root on Linux, and does nothing elsewhere.
    """
    with suppress(OSError):
        if process.is_running() and os.getsid(process.pid) == process.pid:
            Path(f"/proc/{process.pid}/autogroup").write_text("-10")
