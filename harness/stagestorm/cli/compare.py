"""`stagestorm compare`."""

from pathlib import Path
from typing import Annotated

import typer

from stagestorm.cli import flags
from stagestorm.cli.exits import exit_codes

_SIDE = "a run folder, a folder of runs, a list with commas, or a quoted glob."


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=f"What to compare with: {_SIDE}")],
    b: Annotated[
        str, typer.Argument(metavar="B", help="What may be worse, named in the same way.")
    ],
    tolerance: Annotated[
        str, typer.Option(metavar="SHARE", help="How much worse than A does not matter.")
    ] = "10%",
    budget: flags.Budget = "10m",
    markdown: flags.Markdown = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with overlaid charts.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Say whether the runs B are worse than the runs A.

    Exits with 0 if not, 1 if so, and 3 if it cannot tell. Three runs a side show the noise
    between runs.
    """
    with exit_codes():
        from stagestorm.cli.comparing import compare_command
        from stagestorm.cli.outputs import Outputs

        outputs = Outputs(None, markdown, as_json)
        raise typer.Exit(compare_command(a, b, tolerance, budget, html, outputs))
