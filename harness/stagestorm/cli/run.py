"""`stagestorm run` and `stagestorm report`."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stagestorm.cli.exits import CRASHED
from stagestorm.cli.flags import PlanFlags
from stagestorm.cli.outputs import Outputs
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.engine.session import outbound_stop, plans_in, run_plans, save_reports
from stagestorm.engine.storage import open_run
from stagestorm.errors import SetupError
from stagestorm.judge.summary import Summary
from stagestorm.judge.verdict import judge
from stagestorm.outcomes import ExitCode
from stagestorm.plan.options import Options
from stagestorm.report.html import REPORT
from stagestorm.report.progress import Progress
from stagestorm.report.results import PlanResult, results_line, results_table, worst_code
from stagestorm.report.terminal import plain_console, print_summary, print_table
from stagestorm.report.text import one_line

STOP_FILE = "STAGESTORM_STOP_FILE"
"""`schedule` names a file in this variable. A run creates it if the outbound guard stops it."""

_UNFINISHED = "It is still running, or Stagestorm was killed before it could judge it."


class _Results:
    """Collects the result of each plan, and reports every plan however the command ends."""

    def __init__(self, names: Sequence[str], several: bool, outputs: Outputs) -> None:
        self.progress = Progress(plain_console(sys.stderr))
        self._console = plain_console(sys.stderr if outputs.as_json else None)
        self._names, self._several, self._outputs = names, several, outputs
        self._entries: list[PlanResult] = []
        self._saved = True

    @contextmanager
    def reporting(self, out: Path | None = None) -> Iterator[None]:
        try:
            self._outputs.begin(self._with_the_rest(ExitCode.INCONCLUSIVE, _UNFINISHED), out)
            yield
        except SetupError as error:
            if error.outbound:
                _stop_the_schedule()
            self._end_the_rest(ExitCode.BAD_SETUP, *map(str, error.problems))
            raise
        except KeyboardInterrupt:
            self.interrupted(signal.SIGINT)
            raise
        except BaseException:  # A cancelled task or a stray exit must not leave only the passes.
            self._end_the_rest(ExitCode.INCONCLUSIVE, CRASHED)
            raise
        else:
            self._show_all()
        finally:
            self._saved = self._outputs.end(self._entries, self._several)

    @property
    def exit_code(self) -> int:
        return worst_code(self._entries) or (0 if self._saved else ExitCode.INCONCLUSIVE)

    def judged(self, folder: Path, summary: Summary) -> None:
        if outbound_stop(folder):
            _stop_the_schedule()
        # If the reader has gone, as with `| head`, the exit code must still be the verdict's.
        with suppress(OSError):
            print_summary(self._console, summary)
            self._console.print(f"Report: {one_line(str(folder / REPORT))}", soft_wrap=True)
        self._add(PlanResult.judged(folder, summary))

    def refused(self, name: str, error: SetupError) -> None:
        if error.outbound:
            _stop_the_schedule()
        self.progress.say(str(error))
        self._add(PlanResult(name, ExitCode.BAD_SETUP, [*map(str, error.problems)]))

    def interrupted(self, number: int) -> None:
        reason = f"Interrupted by {signal.Signals(number).name} before it could be judged."
        self._entries = self._with_the_rest(128 + number, reason)

    def _add(self, entry: PlanResult) -> None:
        self._entries.append(entry)
        self._outputs.update(self._with_the_rest(ExitCode.INCONCLUSIVE, _UNFINISHED))
        if len(self._names) > 1:
            self.progress.say(f"{len(self._entries)} of {len(self._names)} done.\n")

    def _with_the_rest(self, code: int, *reasons: str) -> list[PlanResult]:
        rest = self._names[len(self._entries) :]
        return [*self._entries, *(PlanResult(name, code, reasons) for name in rest)]

    def _end_the_rest(self, code: int, *reasons: str) -> None:
        """The next plan gets the reasons. If no plan is left, an extra entry holds them."""
        first, *rest = self._names[len(self._entries) :] or ["stagestorm"]
        if rest and not self._entries:
            first, rest = f"{len(self._names)} plans", []
        self._entries.append(PlanResult(first, code, reasons))
        self._entries += [PlanResult(name, code, ["It was never started."]) for name in rest]

    def _show_all(self) -> None:
        if len(self._entries) > 1:
            with suppress(OSError):
                self._console.print(results_line(self._entries), style="bold")
                print_table(self._console, results_table(self._entries))


def _stop_the_schedule() -> None:
    if path := os.environ.get(STOP_FILE):
        Path(path).touch()


def run_command(plans: list[str], given: PlanFlags, options: Options, outputs: Outputs) -> int:
    names, several = _names(plans)
    results, interrupt = _Results(names or [given.name], several, outputs), Interrupt()
    with results.reporting(options.out):
        sources, options = given.sources(plans), replace(options, overrides=given.overrides())
        try:
            interrupt.run(
                run_plans(
                    sources, options, results.progress, interrupt, results.judged, results.refused
                )
            )
        except Interrupted:
            results.progress.say("Interrupted before any load.")
        if interrupt.number:
            results.interrupted(interrupt.number)
    return 128 + interrupt.number if interrupt.number else results.exit_code


def report_command(folders: Sequence[Path], outputs: Outputs) -> int:
    results = _Results([str(folder) for folder in folders], len(folders) > 1, outputs)
    with results.reporting():
        for folder in folders:
            try:
                summary = judge(open_run(folder))
            except SetupError as error:
                results.refused(str(folder), error)
                continue
            try:
                save_reports(folder, summary)
            except OSError as error:
                results.progress.say(
                    f"Warning: the reports in {folder} were not rewritten: {error}"
                )
            results.judged(folder, summary)
    return results.exit_code


def _names(plans: Sequence[str]) -> tuple[list[str], bool]:
    """What to call each plan until it has been read, and whether several may have been meant."""
    names: list[str] = []
    for plan in plans:
        try:
            names += map(str, plans_in(plan))
        except SetupError:
            names.append(plan)
    return [Path(name).stem or name for name in names], len(plans) > 1 or names != list(plans)
