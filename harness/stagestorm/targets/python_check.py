"""The plan's own check in Python."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stagestorm.targets.calling import as_async, takes
from stagestorm.targets.check_clock import CheckClock
from stagestorm.targets.direct import CHECKING
from stagestorm.targets.references import describe
from stagestorm.targets.silence import passes_in_silence


class PythonCheck:
    def __init__(self, function: Callable[..., Any], clock: CheckClock) -> None:
        self._function = as_async(clock.timing(function))
        self._takes_metadata = takes(function, "metadata")
        self._none_passes = passes_in_silence(function)

    async def complaint(self, input: Any, output: Any, metadata: dict[str, Any]) -> str | None:
        """What it has against the answer, if anything. Raises if it gives no verdict."""
        extra = {"metadata": metadata} if self._takes_metadata else {}
        checking = CHECKING.set(True)
        try:
            said = await self._function(input, output, **extra)
        except AssertionError as error:
            return describe(error)
        finally:
            # A coroutine that is collected unfinished is closed in another context.
            with suppress(ValueError):
                CHECKING.reset(checking)
        if said is None and self._none_passes:
            return None
        if isinstance(said, str):
            return said or "it returned an empty text"
        if type(said).__name__ != "bool":
            raise TypeError(f"the check returned {said!r:.60}, not True or False")
        return None if said else "it returned False"
