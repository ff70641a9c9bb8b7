"""`stagestorm explore`."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stagestorm.cli import flags
from stagestorm.cli.exits import exit_codes
from stagestorm.errors import SetupError

if TYPE_CHECKING:
    from stagestorm.search.explore.terms import Max

_Plan = Annotated[
    str | None,
    typer.Argument(
        metavar="PLAN", help="A plan's file, or a ready plan.", autocompletion=flags.complete_plan
    ),
]
_Out = Annotated[
    Path | None, typer.Option("--out", metavar="FOLDER", help="Where to save what it finds.")
]
_Max = Annotated[
    str | None,
    typer.Option(
        "--max",
        metavar="LOAD",
        help="Never go above this rate, or in a closed loop, this number of users. With "
        "--allow-host, the default is the plan's own peak.",
    ),
]
_Recovery = Annotated[
    str | None, typer.Option("--recovery", metavar="TIME", help="How long recovery may take.")
]
_Skip = Annotated[
    list[str] | None,
    typer.Option("--skip", metavar="NAME", help="Leave out a place, a type, or TYPE:PLACE."),
]
_Seed = Annotated[
    int | None, typer.Option("--seed", metavar="N", min=0, help="Try places in another order.")
]


def explore(
    plan: _Plan = None,
    out: _Out = None,
    budget: flags.Budget = flags.EXPLORE_BUDGET,
    most: _Max = None,
    recovery: _Recovery = None,
    skip: _Skip = None,
    seed: _Seed = None,
    pipeline: flags.Pipeline = None,
    function: flags.Function = None,
    cases: flags.Cases = None,
    base: flags.Base = None,
    settings: flags.Overrides = None,
    allowed_hosts: flags.AllowedHosts = None,
    ray: flags.Ray = None,
) -> None:
    """Find the faults that break a target.

    Each discovery is shrunk, confirmed, and written as a small plan that fails.
    Exits 1 if it found any, 0 if it found none, and 3 if it could not tell or tried too little.
    """
    with exit_codes():
        from stagestorm.engine.interrupt import Interrupt, Interrupted
        from stagestorm.plan.options import Options
        from stagestorm.report.progress import Progress
        from stagestorm.report.terminal import plain_console
        from stagestorm.report.text import one_line, printable
        from stagestorm.search.explore import session
        from stagestorm.search.explore.terminal import account_lines

        if [plan, pipeline, function].count(None) != 2:
            raise SetupError("Name a plan, or else one of --pipeline and --function.")
        given = flags.PlanFlags(pipeline, function, None, cases, None, base, None, settings)
        (source,) = given.sources([plan] if plan else [])
        wishes = session.Wishes(
            flags.budget_s(budget), seed, _recovery_s(recovery), skip or (), _max(most)
        )
        options = Options(out, given.overrides(), allowed_hosts or (), ray=ray)
        progress, interrupt = Progress(plain_console(sys.stderr)), Interrupt()
        try:
            done = interrupt.run(session.explore(source, options, wishes, progress, interrupt))
        except Interrupted as interrupted:
            progress.say("Interrupted before the first trial had ended.")
            raise typer.Exit(128 + interrupted.number) from None
        # With nobody left to read it, as under `| head`, the exit code must still be right.
        with suppress(OSError):
            console = plain_console()
            lines = account_lines(done.account, done.terms, done.folder, options.allowed_hosts)
            for line in ("", *lines):
                console.print(one_line(line), soft_wrap=True)
            # The guard's message has lines of a plan in it.
            shown = printable if done.account.ended == "outbound" else one_line
            console.print(shown(done.account.conclusion), style="bold", soft_wrap=True)
            console.print(one_line(f"Details: {done.folder / session.ACCOUNT}"), soft_wrap=True)
        raise typer.Exit(done.account.exit_code)


def _max(text: str | None) -> "Max | None":
    from stagestorm.search.explore.terms import Max

    if text is None:
        return None
    if users := re.fullmatch(r"\s*([1-9]\d{0,8})\s*(users?)?\s*", text):
        return Max(int(users[1]), in_users=True)
    return Max(flags.max_per_s(text))


def _recovery_s(text: str | None) -> float | None:
    from stagestorm.units import parse_duration_s

    try:
        seconds = None if text is None else parse_duration_s(text)
    except ValueError as error:
        raise SetupError(f"--recovery: {error}") from None
    if seconds == 0:
        raise SetupError("--recovery must be more than zero.")
    return seconds
