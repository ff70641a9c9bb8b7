"""Runs plans whenever a cron expression says, one run at a time, and keeps a history."""

import fcntl
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from stagestorm.errors import SetupError, nearest
from stagestorm.outcomes import ExitCode

HISTORY = "history.jsonl"
_HOOK_TIMEOUT_S = 300.0
_VERDICTS = {
    ExitCode.PASS.value: "pass",
    ExitCode.FAIL.value: "fail",
    ExitCode.BAD_SETUP.value: "not_run",
}


class Clock(Protocol):
    def now(self) -> datetime: ...

    def sleep_until(self, moment: datetime) -> bool:
        """False if it was told to stop instead."""


@dataclass(frozen=True)
class Cron:
    expression: str
    zone: tzinfo

    @classmethod
    def parse(cls, expression: str, zone_name: str) -> "Cron":
        problems = []
        try:
            if next(CronSim(expression, datetime.now(UTC)), None) is None:
                problems.append(f"--cron: '{expression}' never comes round.")
        except CronSimError as error:
            problems.append(f"--cron: {error} in '{expression}'. Write one like '30 2 * * 1-5'.")
        try:
            zone = ZoneInfo(zone_name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            near = nearest(zone_name, sorted(available_timezones())) or "Europe/Berlin"
            problems.append(f"--timezone: unknown zone '{zone_name}'. Write one like {near}.")
        if problems:
            raise SetupError(*problems)
        return cls(expression, zone)

    def after(self, moment: datetime) -> Iterator[datetime]:
        return CronSim(self.expression, moment.astimezone(self.zone))


@dataclass(frozen=True)
class Entry:
    """A line of the history."""

    due: str
    ended: str
    verdict: str
    exit_code: int
    folder: str
    skipped: int
    """How many later times came round while it ran."""


def keep_schedule(
    cron: Cron, out: Path, run: Callable[[Path], int], clock: Clock
) -> Generator[Entry, None, None]:
    """Yields each run's entry, once it is in the history. `run` is given a new folder's path."""
    with _alone_in(out):
        while (due := next(cron.after(clock.now()), None)) and clock.sleep_until(due):
            folder = out / f"{due:%Y%m%d-%H%M%S%z}"
            code, skipped = run(folder), 0
            ended = clock.now().astimezone(cron.zone)
            for later in cron.after(due):
                # By timestamp, as times in one zone compare by the wall clock, which can repeat.
                if later.timestamp() > ended.timestamp():
                    break
                skipped += 1
            due_at, ended_at = (moment.isoformat(timespec="seconds") for moment in (due, ended))
            entry = Entry(
                due_at, ended_at, _VERDICTS.get(code, "inconclusive"), code, str(folder), skipped
            )
            with (out / HISTORY).open("a", encoding="utf-8") as history:
                history.write(json.dumps(asdict(entry)) + "\n")
            yield entry


def call_on_failure(command: str, entry: Entry, interrupted: Callable[[], object]) -> str | None:
    """Run the user's shell command. Returns what went wrong with it, if anything did."""
    told = {"RUN": entry.folder, "VERDICT": entry.verdict, "EXIT_CODE": str(entry.exit_code)}
    env = os.environ | {f"STAGESTORM_{name}": value for name, value in told.items()}
    with subprocess.Popen(
        command, shell=True, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    ) as hook:
        deadline = time.monotonic() + _HOOK_TIMEOUT_S
        while (code := hook.poll()) is None:
            if interrupted() or time.monotonic() > deadline:
                with suppress(ProcessLookupError):
                    os.killpg(hook.pid, signal.SIGKILL)
                return "was ended before it had finished"
            time.sleep(0.05)
    return f"exited with code {code}" if code else None


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        history = (out / HISTORY).open("a")
    except OSError as error:
        raise SetupError(f"The history cannot be kept: {error}") from None
    with history:
        try:
            fcntl.flock(history, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"Another schedule is using {out}. Stop it, or pick another --out."
            ) from None
        yield
