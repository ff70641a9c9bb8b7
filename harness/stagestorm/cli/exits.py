"""However a command ends, its exit code is one of the documented ones."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from stagestorm.errors import SetupError
from stagestorm.outcomes import ExitCode
from stagestorm.report.text import printable


@contextmanager
def exit_codes() -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except SetupError as error:
        if len(error.problems) > 1:
            print(f"{len(error.problems)} problems:", file=sys.stderr)
        print(printable(str(error)), file=sys.stderr)
        raise typer.Exit(ExitCode.BAD_SETUP) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
    except BaseException:
        # Python's own code for a crash is 1, which would read as the target's failure.
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        print("Stagestorm itself failed, so there is no verdict.", file=sys.stderr)
        raise typer.Exit(ExitCode.INCONCLUSIVE) from None
