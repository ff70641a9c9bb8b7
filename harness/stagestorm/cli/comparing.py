"""What `stagestorm compare` does once its flags are read."""

import sys
from contextlib import nullcontext, suppress
from pathlib import Path

from rich.text import Text

from stagestorm.cli.flags import budget_s
from stagestorm.cli.outputs import Outputs
from stagestorm.engine.interrupt import Interrupt
from stagestorm.errors import SetupError
from stagestorm.outcomes import ExitCode, Verdict
from stagestorm.record.manifest import MANIFEST
from stagestorm.report.entries import Entry
from stagestorm.report.html import REPORT
from stagestorm.report.terminal import plain_console
from stagestorm.report.text import one_line
from stagestorm.search.compare import views, wording
from stagestorm.search.compare.comparison import Comparison
from stagestorm.search.compare.page import page
from stagestorm.search.compare.reading import compare_recordings
from stagestorm.search.compare.sides import open_sides
from stagestorm.units import parse_share

_UNFINISHED = "The comparison did not finish."


def compare_command(
    a: str, b: str, tolerance: str, budget: str, html: Path | None, outputs: Outputs
) -> int:
    """The files first say that there is no answer, so that an earlier one is never left in them."""
    interrupt, errors = Interrupt(), plain_console(sys.stderr)
    try:
        try:
            outputs.begin([Entry("compare", ExitCode.INCONCLUSIVE, [_UNFINISHED])])
        finally:
            _write_page(html, _no_answer(_UNFINISHED))
        limits = _tolerance(tolerance), budget_s(budget)
        sides = open_sides(a, b)
        status = errors.status("") if errors.is_interactive else None
        with interrupt.catching(), status or nullcontext():
            tell = status.update if status else errors.print
            found, traces = compare_recordings(
                *sides, *limits, interrupt, lambda line: tell(Text(one_line(line))), bool(html)
            )
    except SetupError as error:
        reasons = [str(problem) for problem in error.problems]
        outputs.end([Entry("compare", ExitCode.BAD_SETUP, reasons)], several=False)
        with suppress(SetupError):
            _write_page(html, _no_answer(*reasons))
        raise
    views.print_comparison(errors if outputs.as_json else plain_console(), found)
    written = outputs.end_with(views.markdown(found), wording.as_json(found))
    try:
        _write_page(html, page(found, traces) if html else "")
    except SetupError as error:
        errors.print(one_line(str(error)))
        written = False
    return found.exit_code or (ExitCode.PASS if written else ExitCode.INCONCLUSIVE)


def _tolerance(text: str) -> float:
    try:
        return parse_share(text)
    except ValueError as error:
        raise SetupError(f"--tolerance: {error}") from None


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
