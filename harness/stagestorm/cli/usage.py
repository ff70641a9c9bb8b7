"""A mistyped command line is a refusal too, and must not leave an earlier pass for CI to find."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from stagestorm.errors import SetupError
from stagestorm.outcomes import ExitCode


class WithOutputs(TyperCommand):
    """A command that takes `--junit`, `--markdown` and `--json`."""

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
        from stagestorm.report.entries import Entry

        outputs = Outputs(junit, markdown, as_json)
        entries = [Entry("stagestorm", ExitCode.BAD_SETUP, [reason])]
        with suppress(SetupError):
            outputs.begin(entries)
        outputs.end(entries, several=False)
