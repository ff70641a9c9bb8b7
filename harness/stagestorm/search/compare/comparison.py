"""Compares the digests of both sides, and gives the answer."""

from dataclasses import dataclass, field
from typing import Any

from stagestorm.outcomes import Verdict, exit_code
from stagestorm.search.compare import caveats
from stagestorm.search.compare.rows import Row, RowStatus, Runs, compare_rows, with_overrides

DEFAULT_TOLERANCE = 0.1
_RANKS = {"wrong_rate": 0, "recovery": 1, "error_rate": 2}


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    a: Runs
    b: Runs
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
    a: Runs,
    b: Runs,
    tolerance: float = DEFAULT_TOLERANCE,
    unfinished: str | None = None,
    signal: int | None = None,
) -> Comparison:
    """`unfinished` says why some runs were not read.

    The rows are then shown but decide nothing, because a test on whichever runs happened to be read
    has no known rate of false alarms.
    """
    stopped = [unfinished] if unfinished else []
    if not (a and b):
        return Comparison(Verdict.INCONCLUSIVE, a, b, tolerance, reasons=stopped, signal=signal)
    rows = sorted(with_overrides(compare_rows(a, b, tolerance), a, b), key=_severity)
    statuses, failures = {row.status for row in rows}, [*caveats.failures(a, b, tolerance)]
    reasons = [*stopped, *failures, *caveats.inconclusive_reasons(a, b, tolerance)]
    verdict = Verdict.INCONCLUSIVE if reasons or RowStatus.UNSURE in statuses else Verdict.PASS
    if (failures or RowStatus.WORSE in statuses) and not unfinished:
        verdict = Verdict.FAIL
    warnings = [*caveats.plan_warnings(a, b), *caveats.warnings(a, b, rows)]
    return Comparison(verdict, a, b, tolerance, rows, reasons, warnings, signal)


def _severity(row: Row) -> tuple[Any, ...]:
    """Wrong answers, recovery and errors come first, then the rest by the size of the change."""
    rank = _RANKS.get(row.key.metric, len(_RANKS))
    size = abs(row.b - row.a) / (max(row.a, row.b) or 1)
    return list(RowStatus).index(row.status), rank, bool(row.key.stage), -round(size, 9)
