"""`stagestorm capacity`, `explore` and `compare`."""

import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from rich.text import Text

from stagestorm.cli import flags
from stagestorm.cli.outputs import Outputs
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.errors import SetupError
from stagestorm.outcomes import ExitCode, Verdict, exit_code
from stagestorm.plan.loader import PlanSource
from stagestorm.plan.options import Options
from stagestorm.plan.traffic import MAX_PER_S
from stagestorm.record.manifest import MANIFEST
from stagestorm.report.html import REPORT
from stagestorm.report.progress import Progress
from stagestorm.report.results import PlanResult
from stagestorm.report.terminal import STYLES, plain_console, print_table
from stagestorm.report.text import one_line, printable
from stagestorm.search.capacity.conclusion import CapacityReport
from stagestorm.search.capacity.run import PAGE, CapacityOptions, find_capacity
from stagestorm.search.capacity.steps import CONFIRMING_S
from stagestorm.search.capacity.views import chart_lines, closing_lines, trials_table
from stagestorm.search.compare import views
from stagestorm.search.compare.comparison import Comparison
from stagestorm.search.compare.page import page
from stagestorm.search.compare.runs import compare_recordings, open_sides
from stagestorm.search.explore.planning import MaxLoad
from stagestorm.search.explore.run import REPORT_FILE, ExploreOptions, run_exploration
from stagestorm.search.explore.views import report_lines
from stagestorm.units import parse_duration_s, parse_per_s, parse_share

_UNFINISHED = "The comparison did not finish."
_INTERRUPTED = "Interrupted before the first trial had ended."


def capacity_command(
    source: PlanSource,
    options: Options,
    fault: str | None,
    maximum: str | None,
    hold: str | None,
    budget: str,
) -> int:
    max_per_s = None if maximum is None else _max_per_s(maximum)
    asked = CapacityOptions(fault, max_per_s, _hold_s(hold, budget), flags.budget_s(budget))
    interrupt, progress = Interrupt(), Progress(plain_console(sys.stderr))
    try:
        found, folder = interrupt.run(find_capacity(source, options, asked, interrupt, progress))
    except Interrupted as interrupted:
        progress.say(_INTERRUPTED)
        return 128 + interrupted.number
    # If the reader has gone, as with `| head`, the exit code must still be right.
    with suppress(OSError):
        _show_capacity(found, folder / PAGE)
    return exit_code(found.verdict, interrupt.number)


def _show_capacity(found: CapacityReport, page: Path) -> None:
    console = plain_console()
    if found.trials:
        print_table(console, trials_table(found))
        console.print("", *chart_lines(found), "", sep="\n", soft_wrap=True)
    headline = f"{found.verdict.upper()}: {found.headline}."
    console.print(one_line(headline), style=f"bold {STYLES[found.verdict]}", soft_wrap=True)
    for line in (*closing_lines(found), f"Report: {page}"):
        console.print(one_line(line), soft_wrap=True)


def explore_command(
    source: PlanSource,
    options: Options,
    budget: str,
    maximum: str | None,
    recovery: str | None,
    skip: Sequence[str],
    seed: int | None,
) -> int:
    asked = ExploreOptions(
        flags.budget_s(budget), seed, _recovery_s(recovery), skip, _max_load(maximum)
    )
    progress, interrupt = Progress(plain_console(sys.stderr)), Interrupt()
    try:
        done = interrupt.run(run_exploration(source, options, asked, progress, interrupt))
    except Interrupted as interrupted:
        progress.say(_INTERRUPTED)
        return 128 + interrupted.number
    with suppress(OSError):
        console = plain_console()
        lines = report_lines(done.report, done.settings, done.folder, options.allowed_hosts)
        for line in ("", *lines):
            console.print(one_line(line), soft_wrap=True)
        # The guard's message has lines of a plan in it.
        shown = printable if done.report.ended == "outbound" else one_line
        console.print(shown(done.report.conclusion), style="bold", soft_wrap=True)
        console.print(one_line(f"Details: {done.folder / REPORT_FILE}"), soft_wrap=True)
    return done.report.exit_code


def compare_command(
    a: str, b: str, tolerance: str, budget: str, html: Path | None, outputs: Outputs
) -> int:
    """It first writes "no answer" to the files, so that an earlier answer never stays in them."""
    interrupt, errors = Interrupt(), plain_console(sys.stderr)
    try:
        try:
            outputs.begin([PlanResult("compare", ExitCode.INCONCLUSIVE, [_UNFINISHED])])
        finally:
            _write_page(html, _no_answer(_UNFINISHED))
        limits = flags.parsed("--tolerance", parse_share, tolerance), flags.budget_s(budget)
        sides = open_sides(a, b)
        status = errors.status("") if errors.is_interactive else None
        with interrupt.catching(), status or nullcontext():
            tell = status.update if status else errors.print
            found, traces = compare_recordings(
                *sides, *limits, interrupt, lambda line: tell(Text(one_line(line))), bool(html)
            )
    except SetupError as error:
        reasons = [str(problem) for problem in error.problems]
        outputs.end([PlanResult("compare", ExitCode.BAD_SETUP, reasons)], several=False)
        with suppress(SetupError):
            _write_page(html, _no_answer(*reasons))
        raise
    views.print_comparison(errors if outputs.as_json else plain_console(), found)
    written = outputs.end_with(views.markdown(found), views.as_json(found))
    try:
        _write_page(html, page(found, traces) if html else "")
    except SetupError as error:
        errors.print(one_line(str(error)))
        written = False
    return found.exit_code or (ExitCode.PASS if written else ExitCode.INCONCLUSIVE)


def _no_answer(*reasons: str) -> str:
    return page(Comparison(Verdict.INCONCLUSIVE, [], [], 0.0, reasons=[*reasons]), {})


def _write_page(path: Path | None, text: str) -> None:
    """Raises SetupError."""
    if path is None:
        return
    if path.suffix.lower() not in (".html", ".htm"):
        raise SetupError(f"--html {path}: name a file that ends in .html.")
    try:
        if path.name == REPORT and (path.parent / MANIFEST).exists():
            raise SetupError(f"--html {path}: that is a run's own report. Name another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise SetupError(f"--html {path}: it cannot be written: {error.strerror}.") from None


def _max_per_s(text: str) -> float:
    rate_per_s = flags.parsed("--max", parse_per_s, text)
    if not 0 < rate_per_s <= MAX_PER_S:
        raise SetupError(f"--max is {text}. It must be above 0, and at most {MAX_PER_S:,}/s.")
    return rate_per_s


def _max_load(text: str | None) -> MaxLoad | None:
    if text is None:
        return None
    if users := re.fullmatch(r"\s*([1-9]\d{0,8})\s*(users?)?\s*", text):
        return MaxLoad(int(users[1]), in_users=True)
    return MaxLoad(_max_per_s(text))


def _hold_s(text: str | None, budget: str) -> float:
    if text is None:
        return CONFIRMING_S
    hold_s = flags.parsed("--hold", parse_duration_s, text)
    if hold_s >= flags.budget_s(budget):
        raise SetupError(
            f"--hold is {text}, so it does not fit in a --budget of {budget}. "
            "Allow about five times the hold."
        )
    return hold_s


def _recovery_s(text: str | None) -> float | None:
    seconds = None if text is None else flags.parsed("--recovery", parse_duration_s, text)
    if seconds == 0:
        raise SetupError("--recovery must be more than zero.")
    return seconds
