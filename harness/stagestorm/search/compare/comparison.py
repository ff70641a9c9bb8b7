"""From the digests of both sides to the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stagestorm.outcomes import Verdict, exit_code
from stagestorm.search.compare import caveats
from stagestorm.search.compare.digest import Digest
from stagestorm.search.compare.metrics import METRICS
from stagestorm.search.compare.plans import plan_warnings
from stagestorm.search.compare.rows import Row, Status, compare_rows
from stagestorm.search.compare.rulings import ruled

DEFAULT_TOLERANCE = 0.1


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    a: Sequence[Digest]
    b: Sequence[Digest]
    tolerance: float
    rows: list[Row] = field(default_factory=list)
    """The worst first."""
    reasons: list[str] = field(default_factory=list)
    """Why it is not a pass, besides the rows."""
    warnings: list[str] = field(default_factory=list)
    signal: int | None = None

    @property
    def exit_code(self) -> int:
        return exit_code(self.verdict, self.signal)


def compare(
    a: Sequence[Digest],
    b: Sequence[Digest],
    tolerance: float = DEFAULT_TOLERANCE,
    unfinished: str | None = None,
    signal: int | None = None,
) -> Comparison:
    """`unfinished` says why some runs are missing. Then the rows are shown, but decide nothing:
    a test that is tried on whichever runs happen to be in has no known rate of false alarms.
    """
    stopped = [unfinished] if unfinished else []
    if not (a and b):
        return Comparison(Verdict.INCONCLUSIVE, a, b, tolerance, reasons=stopped, signal=signal)
    rows = sorted(ruled(compare_rows(a, b, tolerance), a, b), key=_gravity)
    statuses, failures = {row.status for row in rows}, caveats.failures(a, b, tolerance)
    reasons = [*stopped, *failures, *caveats.doubts(a, b, tolerance)]
    verdict = Verdict.INCONCLUSIVE if reasons or Status.UNSURE in statuses else Verdict.PASS
    if (failures or Status.WORSE in statuses) and not unfinished:
        verdict = Verdict.FAIL
    warnings = [*plan_warnings(a, b), *caveats.warnings(a, b, rows)]
    return Comparison(verdict, a, b, tolerance, rows, reasons, warnings, signal)


def _gravity(row: Row) -> tuple[Any, ...]:
    """Wrong answers, recovery and errors come first, then the rest by the size of the change."""
    rank = min(list(METRICS).index(row.key.metric), 3)
    size = abs(row.b - row.a) / (max(row.a, row.b) or 1)
    return list(Status).index(row.status), rank, bool(row.key.stage), -round(size, 9)
