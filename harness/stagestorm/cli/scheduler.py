"""`stagestorm schedule`: runs plans on a cron expression, one run at a time, with a history."""

import fcntl
import itertools
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from stagestorm.cli.run import STOP_FILE
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.engine.session import load_all
from stagestorm.errors import SetupError, nearest
from stagestorm.outcomes import ExitCode
from stagestorm.plan.address import allow_host_flags
from stagestorm.plan.options import Options
from stagestorm.plan.resolve import parse_override
from stagestorm.processes.supervisor import Supervisor, python_module

HISTORY = "history.jsonl"
_HOOK_TIMEOUT_S = 300.0
_VERDICTS = {
    ExitCode.PASS.value: "pass",
    ExitCode.FAIL.value: "fail",
    ExitCode.BAD_SETUP.value: "not_run",
}
# Short, so that the scheduler notices when the clock is changed or a laptop wakes.
_POLL_S = 0.2


class SchedulerClock(Protocol):
    def now(self) -> datetime: ...

    def sleep_until(self, moment: datetime) -> bool:
        """Returns False if it was interrupted."""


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
class HistoryEntry:
    """A line of the history."""

    due: str
    ended: str
    verdict: str
    exit_code: int
    folder: str
    skipped: int
    """How many later runs fell due while it ran."""


def keep_schedule(
    cron: Cron, out: Path, run: Callable[[Path], int], clock: SchedulerClock
) -> Generator[HistoryEntry, None, None]:
    """Yields each run's entry, once it is in the history. `run` is given a new folder's path."""
    with _locked(out):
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
            entry = HistoryEntry(
                due_at, ended_at, _VERDICTS.get(code, "inconclusive"), code, str(folder), skipped
            )
            with (out / HISTORY).open("a", encoding="utf-8") as history:
                history.write(json.dumps(asdict(entry)) + "\n")
            yield entry


def call_on_failure(
    command: str, entry: HistoryEntry, interrupted: Callable[[], object]
) -> str | None:
    """Runs the user's shell command. Returns what went wrong with it, if anything did."""
    variables = {"RUN": entry.folder, "VERDICT": entry.verdict, "EXIT_CODE": str(entry.exit_code)}
    env = os.environ | {f"STAGESTORM_{name}": value for name, value in variables.items()}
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
def _locked(out: Path) -> Iterator[None]:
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


class _WallClock:
    def __init__(self, interrupt: Interrupt) -> None:
        self._interrupt = interrupt

    def now(self) -> datetime:
        return datetime.now(UTC)

    def sleep_until(self, moment: datetime) -> bool:
        if not self._interrupt.number:
            _say(f"The next run is at {moment:%Y-%m-%d %H:%M:%S %Z}.")
        while not self._interrupt.number and (left_s := moment.timestamp() - time.time()) > 0:
            time.sleep(min(left_s, _POLL_S))
        return not self._interrupt.number


def schedule_command(
    plans: Sequence[str],
    cron: Cron,
    out: Path,
    on_failure: str | None,
    runs: int | None,
    settings: Sequence[str],
    allowed_hosts: Sequence[str],
) -> int:
    interrupt = Interrupt()
    options = Options(None, [parse_override(text) for text in settings], allowed_hosts)

    async def check() -> None:
        with Supervisor() as supervisor, interrupt.cancelling():
            await load_all(supervisor, plans, options, try_code=True)

    guard_stopped = False

    def run(folder: Path) -> int:
        """Runs in a subprocess, so that a crash cannot end the schedule."""
        nonlocal guard_stopped
        flags = [*(f"--set={s}" for s in settings), *allow_host_flags(allowed_hosts)]
        command = python_module("stagestorm", "run", f"--out={folder}", *flags, "--", *plans)
        with TemporaryDirectory(prefix="stagestorm-schedule-") as scratch:
            stop_file = Path(scratch, "stop")
            code = _exit_code_of(command, {**os.environ, STOP_FILE: str(stop_file)}, interrupt)
            guard_stopped = stop_file.exists()
        return code

    codes = set()
    with suppress(Interrupted):
        interrupt.run(check())
    with (
        interrupt.catching(),
        closing(keep_schedule(cron, out, run, _WallClock(interrupt))) as entries,
    ):
        _say(f"Running on '{cron.expression}' in {cron.zone}. The history is in {out / HISTORY}.")
        for entry in itertools.islice(entries, runs):
            codes.add(entry.exit_code)
            skipped = f" It ran past {entry.skipped} later times, which were skipped."
            _say(f"{entry.due}: {entry.verdict}.{skipped if entry.skipped else ''}")
            hook = on_failure if entry.exit_code and not interrupt.number else None
            if hook and (failure := call_on_failure(hook, entry, lambda: interrupt.number)):
                _say(f"Warning: the --on-failure command {failure}.")
            if guard_stopped and not interrupt.number:
                _say("The schedule ends here, so that those calls are not tried again.")
                before_load = entry.exit_code == ExitCode.BAD_SETUP
                return ExitCode.BAD_SETUP if before_load else ExitCode.INCONCLUSIVE
    if interrupt.number:
        return 128 + interrupt.number
    if ExitCode.FAIL in codes:
        return ExitCode.FAIL
    return ExitCode.PASS if codes == {ExitCode.PASS} else ExitCode.INCONCLUSIVE


def _exit_code_of(command: Sequence[str], env: Mapping[str, str], interrupt: Interrupt) -> int:
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    ) as child:
        while child.poll() is None and not interrupt.number:
            time.sleep(_POLL_S)
        child.send_signal(signal.SIGTERM)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _say(text: str) -> None:
    with suppress(OSError):
        print(text, flush=True)
