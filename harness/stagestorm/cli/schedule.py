"""`stagestorm schedule`."""

import itertools
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from stagestorm.cli.run import STOP_FILE
from stagestorm.cli.scheduler import HISTORY, Cron, call_on_failure, keep_schedule
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.engine.session import load_all
from stagestorm.outcomes import ExitCode
from stagestorm.plan.allowed_hosts import allow_host_flags
from stagestorm.plan.options import Options
from stagestorm.plan.resolve import parse_override
from stagestorm.processes.supervisor import Supervisor, python_module

# Short, so that a clock that is set, or a laptop that wakes, is noticed.
_NAP_S = 0.2


class _WallClock:
    def __init__(self, interrupt: Interrupt) -> None:
        self._interrupt = interrupt

    def now(self) -> datetime:
        return datetime.now(UTC)

    def sleep_until(self, moment: datetime) -> bool:
        if not self._interrupt.number:
            _say(f"The next run is at {moment:%Y-%m-%d %H:%M:%S %Z}.")
        while not self._interrupt.number and (left_s := moment.timestamp() - time.time()) > 0:
            time.sleep(min(left_s, _NAP_S))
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
        """In a process of its own, so that no crash of a run can end the schedule."""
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
            skipped = f" It ran past {entry.skipped} later times, which were skipped." * bool(
                entry.skipped
            )
            _say(f"{entry.due}: {entry.verdict}.{skipped}")
            failed = entry.exit_code and on_failure and not interrupt.number
            if failed and (
                trouble := call_on_failure(str(on_failure), entry, lambda: interrupt.number)
            ):
                _say(f"Warning: the --on-failure command {trouble}.")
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
            time.sleep(_NAP_S)
        child.send_signal(signal.SIGTERM)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _say(text: str) -> None:
    with suppress(OSError):
        print(text, flush=True)
