"""Variations of one plan, run in turn on a warm fleet, within a budget of time."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stagestorm.engine import preflight
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.engine.recorder import open_run
from stagestorm.engine.run import execute
from stagestorm.engine.session import outbound_stop, save_reports
from stagestorm.engine.warm import Warm
from stagestorm.errors import SetupError
from stagestorm.judge.summary import Summary
from stagestorm.judge.verdict import judge
from stagestorm.plan.loader import LoadedPlan, PlanSource
from stagestorm.plan.options import Options, overrides_of
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.folder import RunFolder, needing_room, slug
from stagestorm.record.reader import Recording
from stagestorm.report.progress import Progress

_TRIALS = "trials"


class OutOfTime(Exception):
    """The budget ran out. A trial that it cut short is saved, but says nothing of the target."""


class StoppedByGuard(Exception):
    """The outbound guard stopped a trial. Another would only send more calls out."""


@dataclass(frozen=True)
class Trial:
    number: int
    folder: Path
    summary: Summary
    took_s: float
    """From start to finish, with setting up and judging."""

    def recording(self) -> Recording:
        return open_run(self.folder)


class _Warnings(Progress):
    """Of all that trials say, only what needs attention is shown, and only once."""

    def __init__(self, shown: Progress) -> None:
        super().__init__()
        self._shown = shown
        self._said: set[str] = set()

    def notify(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._shown.say(text)


class Trials:
    def __init__(
        self,
        supervisor: Supervisor,
        warm: Warm,
        base: preflight.Runnable,
        options: Options,
        out: Path,
        ends_at: float,
        interrupt: Interrupt,
        progress: Progress,
    ) -> None:
        self.out = out
        """The search's folder. Each trial is a run folder in `trials/` there."""
        self.done: list[Trial] = []
        self._supervisor = supervisor
        self._warm = warm
        self._warnings = _Warnings(progress)
        self._base = base
        self._options = options
        self._ends_at = ends_at
        self._interrupt = interrupt

    @property
    def base(self) -> LoadedPlan:
        """The plan as the user gave it."""
        return self._base.loaded

    @property
    def left_s(self) -> float:
        return max(0.0, self._ends_at - time.monotonic())

    async def rest(self, duration_s: float) -> None:
        """Raises Interrupted."""
        with self._interrupt.cancelling():
            await asyncio.sleep(duration_s)

    async def run(self, label: str, changes: Mapping[str, Any]) -> Trial:
        """Run the plan with `changes`, which are as `--set` takes them, on a new target.

        Raises OutOfTime, StoppedByGuard, Interrupted, and SetupError for a trial that cannot start.
        """
        if not self.left_s:
            raise OutOfTime
        try:
            self.done.append(await self._run(len(self.done) + 1, label, changes))
        except SetupError as error:
            if error.outbound and self.done:
                raise StoppedByGuard(
                    f"The search was stopped before trial {len(self.done) + 1}: {error}"
                ) from None
            raise
        return self.done[-1]

    async def _run(self, number: int, label: str, changes: Mapping[str, Any]) -> Trial:
        began_at = time.monotonic()
        options = replace(
            self._options,
            out=self.out / _TRIALS / f"{number:03}-{slug(label)}",
            overrides=[*self._options.overrides, *overrides_of(changes)],
        )
        with needing_room(), self._interrupt.cancelling():
            runnable = await preflight.load(
                self._supervisor, self._base.source, options.overrides, options.allowed_hosts
            )
        try:
            folder = await execute(
                runnable, options, self._warnings, self._interrupt, None, self._warm, self._ends_at
            )
        except TimeoutError:
            if self.left_s:
                raise
            raise OutOfTime from None
        finally:
            runnable.casebook.unlink(missing_ok=True)
        in_time = bool(self.left_s)
        summary = await asyncio.to_thread(judge, open_run(folder))
        with needing_room(folder):
            save_reports(folder, summary)
        if self._interrupt.number:
            raise Interrupted(self._interrupt.number)
        if reason := outbound_stop(folder):
            where = f"{_TRIALS}/{folder.name}"
            raise StoppedByGuard(f"The search was stopped in {where}: {reason.in_lines()}")
        if not in_time:
            raise OutOfTime
        return Trial(number, folder, summary, time.monotonic() - began_at)


@asynccontextmanager
async def open_trials(
    source: PlanSource,
    options: Options,
    search: str,
    budget_s: float,
    interrupt: Interrupt,
    progress: Progress | None = None,
) -> AsyncIterator[Trials]:
    """Without `options.out`, the folder is `runs/TIME-NAME-SEARCH`. Raises SetupError."""
    ends_at = time.monotonic() + budget_s
    async with AsyncExitStack() as stack:
        with needing_room(), interrupt.cancelling():
            supervisor = stack.enter_context(Supervisor())
            base = await preflight.load(
                supervisor, source, options.overrides, options.allowed_hosts
            )
        folder = RunFolder.claim(f"{base.loaded.plan.name}-{search}", options.out)
        stack.callback(_leave_nothing_empty, folder)
        warm, progress = stack.enter_context(Warm()), progress or Progress()
        for note in base.loaded.notes_on_cases:
            progress.say(note)
        yield Trials(supervisor, warm, base, options, folder.path, ends_at, interrupt, progress)


def _leave_nothing_empty(folder: RunFolder) -> None:
    """So that the same `--out` works again after a search that could not start."""
    for inner in (folder.logs, folder.path / _TRIALS):
        with suppress(OSError):
            inner.rmdir()
    if not any(folder.path.glob("*")):
        folder.give_back()
