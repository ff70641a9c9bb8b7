"""Starts the programs that are measured, and reads their CPU time from outside."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

ROOT = Path(__file__).parent.parent
CORES = len(os.sched_getaffinity(0))
_MAX_S = 600.0


class NotMeasured(Exception):
    """Says why there is no figure."""


@dataclass(frozen=True)
class Child:
    process: psutil.Popen
    log: IO[str]

    def tell(self, line: object) -> None:
        print(line, file=self.process.stdin, flush=True)

    def hear(self) -> Any:
        """Its next line of JSON."""
        for line in self.process.stdout:
            if line.startswith('{"'):
                return json.loads(line)
        raise self.failure()

    def said(self) -> str:
        return os.pread(self.log.fileno(), 1 << 24, 0).decode(errors="replace")

    def failure(self) -> NotMeasured:
        last = " ".join(self.said().strip().splitlines()[-3:])
        return NotMeasured(f"`{' '.join(self.process.args)}` failed: {last}")

    def family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []


def module(name: str, *args: object, python: str = sys.executable) -> list[str]:
    return [python, "-m", name, *map(str, args)]


@contextmanager
def started(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[Child]:
    """It and its descendants end with the context, or after ten minutes."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with (
        tempfile.TemporaryFile("a+") as log,
        psutil.Popen(
            command,
            env={**os.environ, "PYTHONPATH": paths, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        child = Child(process, log)
        watchdog = threading.Timer(_MAX_S, _end, [child])
        watchdog.start()
        try:
            yield child
        finally:
            watchdog.cancel()
            _end(child)


def _end(child: Child) -> None:
    family = child.family()
    for process in family:
        with suppress(psutil.Error):
            process.kill()


@dataclass(frozen=True)
class Usage:
    """The CPU time of some processes over a stretch of time, by their roles."""

    seconds: float
    cpu_s: Counter[str]
    busy_s: float
    """Of the whole machine, less the benchmark's own process."""

    @classmethod
    def so_far(
        cls, *children: Child, role: Callable[[psutil.Process], str] = lambda _: "peer"
    ) -> "Usage":
        cpu_s: Any = Counter()
        for process in (process for child in children for process in child.family()):
            with suppress(psutil.Error):
                # The first four include the time of children that have ended.
                cpu_s[role(process)] += sum(process.cpu_times()[:4])
        # Idle time is measured exactly, where the kinds of busy time are only sampled.
        now, cores = time.monotonic(), psutil.cpu_times(percpu=True)
        idle_s = sum(cores[n].idle + cores[n].iowait for n in os.sched_getaffinity(0))
        return cls(now, cpu_s, now * CORES - idle_s - time.process_time())

    def __sub__(self, earlier: "Usage") -> "Usage":
        return Usage(
            self.seconds - earlier.seconds, self.cpu_s - earlier.cpu_s, self.busy_s - earlier.busy_s
        )

    @property
    def noise(self) -> float:
        """The share of the machine that went to other work."""
        return max(0.0, self.busy_s - self.cpu_s.total()) / (self.seconds * CORES)


@dataclass(frozen=True)
class Work:
    """How many requests ended in a stretch of steady load, and what they cost."""

    requests: int
    usage: Usage

    @property
    def per_s(self) -> float:
        return self.requests / self.usage.seconds

    def cpu_us(self, *roles: str) -> float:
        """For each request, in these roles, or by default in all but the server under load."""
        counted = roles or self.usage.cpu_s.keys() - {"server"}
        return sum(self.usage.cpu_s[role] for role in counted) / self.requests * 1e6
