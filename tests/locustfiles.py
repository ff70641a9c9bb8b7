"""Runs many locustfiles at once, each in a fork of one Locust worker, with no coordinator."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Result:
    rows: dict = field(default_factory=lambda: defaultdict(list))
    """By the name of the request."""
    problems: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    log: str = ""
    duration_s: float = 0.0
    reports: int = 0
    """How many of its messages had rows."""

    @property
    def outcomes(self):
        return Counter(row.outcome.value for rows in self.rows.values() for row in rows)

    @property
    def outcomes_by_name(self):
        return {name: {row.outcome.value for row in rows} for name, rows in self.rows.items()}


def run_all(folder, jobs, quiet):
    """`jobs` maps names to jobs. The `quiet` ones run once the others have ended."""
    from stagestorm.processes.wire import Done, JobRefused, LoadProgress

    waves = {}, {}
    for number, (name, job) in enumerate(jobs.items()):
        waves[name in quiet][number] = job
    (folder / "jobs").write_bytes(pickle.dumps(waves))
    subprocess.run([sys.executable, "-P", __file__], cwd=folder, check=True, timeout=120)
    results = {}
    for number, name in enumerate(jobs):
        results[name] = result = Result(log=(folder / f"{number}.log").read_text())
        assert (folder / f"{number}.sent").exists(), result.log
        names = []
        for message in pickle.loads((folder / f"{number}.sent").read_bytes()):
            if isinstance(message, LoadProgress):
                names += message.names
                result.reports += bool(message.rows)
                for row in message.rows:
                    result.rows[names[row.case]].append(row)
            elif isinstance(message, Done):
                result.problems, result.duration_s = message.problems, message.duration_s
            elif isinstance(message, JobRefused):
                result.refusals = list(map(str, message.problems))
    return results


class _Coordinator:
    def __init__(self, barrier):
        self.barrier = barrier
        self.channel, self.sent = self, []
        self.send = self.sent.append

    def wait_for_start(self, hosts):
        """Waits until every fork has loaded its file or ended, and so has closed the pipe."""
        _close(self.barrier[1])
        os.read(self.barrier[0], 1)
        return time.monotonic()

    def stop_requested(self):
        return False


def _close(descriptor):
    """gevent's `os.close` waits for the event loop's next turn."""
    os.closerange(descriptor, descriptor + 1)


def _main():
    from stagestorm.load.locustfile.runner import run_locustfile

    gc.freeze()  # Or each fork's first collection would copy every page.
    for wave in pickle.loads(Path("jobs").read_bytes()):
        _run_together(run_locustfile, wave)


def _run_together(run_locustfile, jobs):
    forks, barrier = [], os.pipe()
    for number, job in jobs.items():
        if pid := os.fork():
            forks.append(pid)
            continue
        try:
            signal.alarm(60)
            with Path(f"{number}.log").open("w") as log:
                os.dup2(log.fileno(), 2)
            run_locustfile(job, coordinator := _Coordinator(barrier))
            Path(f"{number}.sent").write_bytes(pickle.dumps(coordinator.sent))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    _close(barrier[1])
    for pid in forks:
        os.waitpid(pid, 0)


if __name__ == "__main__":
    _main()
