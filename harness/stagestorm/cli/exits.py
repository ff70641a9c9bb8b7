"""However a command ends, it has a documented exit code and leaves no earlier pass behind."""

import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import typer
from typer.core import TyperCommand

from stagestorm.errors import SetupError
from stagestorm.outcomes import ExitCode
from stagestorm.report.text import printable

CRASHED = "Stagestorm itself failed, so there is no verdict."


class Command(TyperCommand):
    """Exits with the code that its function returns, or with the code for what it raises."""

    def invoke(self, ctx: Any) -> NoReturn:
        try:
            code = super().invoke(ctx) or ExitCode.PASS
        except SetupError as error:
            if len(error.problems) > 1:
                print(f"{len(error.problems)} problems:", file=sys.stderr)
            print(printable(str(error)), file=sys.stderr)
            code = ExitCode.BAD_SETUP
        except KeyboardInterrupt:
            code = 130
        except BaseException:
            # Python's own code for a crash is 1, which would read as the target's failure.
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
            print(CRASHED, file=sys.stderr)
            code = ExitCode.INCONCLUSIVE
        raise typer.Exit(code)


class CommandWithOutputs(Command):
    """Takes `--junit`, `--markdown` and `--json`, and writes a usage error to them too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = list(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            # Typer does not export the class of usage errors.
            is_misuse = getattr(error, "exit_code", None) == ExitCode.BAD_SETUP
            if is_misuse and not ctx.resilient_parsing:
                lenient = self.make_context(
                    ctx.info_name, given, resilient_parsing=True, ignore_unknown_options=True
                )
                _refuse(lenient.params, getattr(error, "format_message", error.__str__)())
            raise


def _refuse(params: dict[str, Any], reason: str) -> None:
    junit, markdown = (Path(params[n]) if params.get(n) else None for n in ("junit", "markdown"))
    as_json = bool(params.get("as_json"))
    if junit or markdown or as_json:
        from stagestorm.cli.outputs import Outputs
        from stagestorm.report.results import PlanResult

        outputs = Outputs(junit, markdown, as_json)
        entries = [PlanResult("stagestorm", ExitCode.BAD_SETUP, [reason])]
        with suppress(SetupError):
            outputs.begin(entries)
        outputs.end(entries, several=False)
