"""`stagestorm capacity`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stagestorm.cli import flags
from stagestorm.cli.exits import exit_codes
from stagestorm.errors import SetupError

if TYPE_CHECKING:
    from stagestorm.search.capacity.finding import Capacity


def capacity(
    plan: Annotated[
        str | None,
        typer.Argument(
            metavar="PLAN",
            help="A plan file, or the name of a ready plan.",
            autocompletion=flags.complete_plan,
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A new folder. Default: runs/TIME-NAME-capacity."),
    ] = None,
    fault: Annotated[
        str | None, typer.Option(metavar="NAME", help="Keep this fault of the plan active.")
    ] = None,
    most: Annotated[
        str | None,
        typer.Option(
            "--max",
            metavar="RATE",
            help="Never send more than this. Default: 10000/s, or with --allow-host, the plan's "
            "own peak.",
        ),
    ] = None,
    hold: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Hold the result for this long. Default: 2m. Less leaves it unconfirmed.",
        ),
    ] = None,
    budget: flags.Budget = flags.CAPACITY_BUDGET,
    pipeline: flags.Pipeline = None,
    function: flags.Function = None,
    url: flags.Url = None,
    cases: flags.Cases = None,
    base: flags.Base = None,
    overrides: flags.Overrides = None,
    allowed_hosts: flags.AllowedHosts = None,
    ray: flags.Ray = None,
) -> None:
    """Find the highest rate at which a plan's expectations hold.

    Exits 0 if the base load or more was confirmed, 1 if it broke, and 3 if neither was shown.
    """
    with exit_codes():
        from stagestorm.engine.interrupt import Interrupt, Interrupted
        from stagestorm.outcomes import exit_code
        from stagestorm.plan.options import Options
        from stagestorm.report.progress import Progress
        from stagestorm.report.terminal import plain_console
        from stagestorm.search.capacity.search import PAGE, Question, find_capacity

        given = flags.PlanFlags(pipeline, function, url, cases, None, base, None, overrides)
        (source,) = given.sources([plan] if plan else [])
        most_per_s = None if most is None else flags.max_per_s(most)
        question = Question(fault, most_per_s, _hold_s(hold, budget), flags.budget_s(budget))
        options = Options(out, given.overrides(), allowed_hosts or [], ray=ray)
        interrupt, progress = Interrupt(), Progress(plain_console(sys.stderr))
        try:
            found, folder = interrupt.run(
                find_capacity(source, options, question, interrupt, progress)
            )
        except Interrupted as interrupted:
            progress.say("Interrupted before the first trial had ended.")
            raise typer.Exit(128 + interrupted.number) from None
        with suppress(OSError):
            _show(found, folder / PAGE)
        raise typer.Exit(exit_code(found.verdict, interrupt.number))


def _hold_s(text: str | None, budget: str) -> float:
    from stagestorm.search.capacity.quota import CONFIRMING_S
    from stagestorm.units import parse_duration_s

    if text is None:
        return CONFIRMING_S
    try:
        hold_s = parse_duration_s(text)
    except ValueError as error:
        raise SetupError(f"--hold: {error}") from None
    if hold_s >= flags.budget_s(budget):
        raise SetupError(
            f"--hold is {text}, so it does not fit in a --budget of {budget}. "
            "Allow about five times the hold."
        )
    return hold_s


def _show(found: "Capacity", page: Path) -> None:
    from stagestorm.report.terminal import STYLES, plain_console, print_table
    from stagestorm.report.text import one_line
    from stagestorm.search.capacity.showing import chart_lines, closing_lines, trials_table

    console = plain_console()
    if found.trials:
        print_table(console, trials_table(found))
        console.print("", *chart_lines(found), "", sep="\n", soft_wrap=True)
    headline = f"{found.verdict.upper()}: {found.headline}."
    console.print(one_line(headline), style=f"bold {STYLES[found.verdict]}", soft_wrap=True)
    for line in (*closing_lines(found), f"Report: {page}"):
        console.print(one_line(line), soft_wrap=True)
