"""Runs the real command in a process of its own, and notes every process that it starts."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

from processes import alive, command_of, favour_session, wait_until
from stagestorm.record.manifest import Manifest
from warm_ray import Loan
from watching import get

TARGETS = Path(__file__).parent / "runs" / "app.py"
_SCAN_EVERY_S = 0.25  # Listing a process's children reads all of /proc.
_MANY_RUNS = {"capacity", "explore", "schedule"}


def write_plan(folder, text, name="plan.yaml"):
    folder.mkdir(exist_ok=True)
    shutil.copy(TARGETS, folder)
    (folder / name).write_text(textwrap.dedent(text))
    return folder


def steady(rate, duration):
    return f"{{arrivals: uniform, phases: [{{name: steady, rate: {rate}, duration: {duration}}}]}}"


class Command:
    warm_ray = None
    """The warm Ray, if this test may use it. It serves one plain `run` at a time."""
    _borrower = None

    def __init__(self, folder, *args, env=None, prefix=(), program=None):
        self.out = folder / "out"
        self.family = set()
        self._streams = folder / "stdout.txt", folder / "stderr.txt"
        self._scanned_at = 0.0
        self._many_runs = bool(_MANY_RUNS.intersection(args[:1]))
        plain = args[:1] == ("run",) and not (env or prefix or program)
        loan = self._borrow() if plain else None
        program = loan.program if loan else program or [sys.executable, "-P", "-m", "stagestorm"]
        with self._streams[0].open("w") as stdout, self._streams[1].open("w") as stderr:
            self.process = psutil.Popen(
                [*prefix, *program, *map(str, args)],
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                # Linux shares a busy CPU between sessions, so other tests cannot starve it.
                start_new_session=True,
            )
        self._loan = loan

    def _borrow(self):
        if not Command.warm_ray or (Command._borrower and Command._borrower.process.poll() is None):
            return None
        loan, Command._borrower = Loan(Command.warm_ray), self
        return loan

    def _note_family(self):
        self._scanned_at = time.monotonic()
        with suppress(psutil.Error):
            self.family.update(self.process.children(recursive=True))
        if self._loan:
            self.family.update(self._loan.new_forks())
        # A run's verdict depends on its timing, so under load it goes before others' start-ups.
        if self._many_runs or "Running." in self.stderr:
            for process in (self.process, *self.family):
                favour_session(process)

    def until(self, condition, timeout_s=180):
        def holds():
            ended = self.process.poll() is not None
            result = condition()
            if result or time.monotonic() - self._scanned_at > _SCAN_EVERY_S:
                self._note_family()
            assert result or not ended, f"it ended early:\n{self.stderr}"
            return result

        try:
            return wait_until(holds, timeout_s)
        except BaseException:
            with suppress(psutil.Error):
                self.process.terminate()
            self.process.wait()
            raise

    def finish(self, timeout_s=180):
        """Waits for the end, and checks what must hold however a run ends."""
        self.until(lambda: self.process.poll() is not None, timeout_s)
        assert alive(self.family) == []
        assert "Traceback" not in self.stderr, self.stderr
        if (self.out / "summary.json").exists():
            assert sum(self.summary["outcomes"].values()) == self.summary["scheduled"]
        return self

    def member(self, argument):
        """By a whole argument, as a path in any process's command may hold the test's name."""
        return next(p for p in alive(self.family) if argument in command_of(p))

    def metrics(self):
        manifest = self.out / "run.json"
        return get(json.loads(manifest.read_text())["metrics_url"]) if manifest.exists() else ""

    def answered(self):
        """How many requests the run itself has counted as ok. It says "Running." before any."""
        ok = r'^stagestorm_requests_total{.*outcome="ok".*} (\S+)'
        return int(sum(map(float, re.findall(ok, self.metrics(), re.M))))

    @property
    def code(self):
        return self.process.returncode

    @property
    def stdout(self):
        return self._streams[0].read_text()

    @property
    def stderr(self):
        return self._streams[1].read_text()

    @property
    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    @property
    def manifest(self):
        return Manifest.load(self.out)

    @property
    def outcomes(self):
        return {name: count for name, count in self.summary["outcomes"].items() if count}

    def table(self, name):
        return pd.read_parquet(self.out / f"{name}.parquet")


def start(folder, plan, *args, **options):
    return Command(write_plan(folder, plan), "run", "plan.yaml", "--out", "out", *args, **options)


def run(folder, plan, *args, **options):
    return start(folder, plan, *args, **options).finish()
