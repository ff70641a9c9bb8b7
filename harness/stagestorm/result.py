"""A judged run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    """What `stagestorm.run` returns. It is true only if the run passed."""

    verdict: str
    """`pass`, `fail` or `inconclusive`."""
    exit_code: int
    reasons: list[str]
    """Why it is not a pass; empty if it is."""
    folder: Path
    summary: dict[str, Any] = field(repr=False)
    """The contents of `summary.json`."""

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed
