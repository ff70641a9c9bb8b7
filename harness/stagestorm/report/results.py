"""The result of each plan that a command was given, including plans with no verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from stagestorm.judge.summary import Summary
from stagestorm.outcomes import FAILED, ExitCode, Outcome
from stagestorm.record.manifest import FORMAT
from stagestorm.report.tables import TextTable, percentile_cells, verdict_caveat
from stagestorm.units import count_of

NO_VERDICT = "no verdict"
_WORST_FIRST = (ExitCode.FAIL, ExitCode.BAD_SETUP, ExitCode.INCONCLUSIVE, ExitCode.PASS)


@dataclass(frozen=True)
class PlanResult:
    """It has no summary if the plan was refused, never started, or stopped before judging."""

    name: str
    exit_code: int
    reasons: Sequence[str]
    summary: Summary | None = None
    folder: Path | None = None

    @classmethod
    def judged(cls, folder: Path, summary: Summary) -> "PlanResult":
        return cls(summary.name, summary.exit_code, summary.reasons, summary, folder)

    @property
    def verdict(self) -> str:
        return str(self.summary.verdict) if self.summary else NO_VERDICT

    def as_json(self) -> Any:
        if self.summary:
            # msgspec's encoder writes NaN as null.
            return msgspec.json.decode(msgspec.json.encode(self.summary.as_json()))
        return {
            "format": FORMAT,
            "name": self.name,
            "verdict": None,
            "exit_code": self.exit_code,
            "reasons": list(self.reasons),
        }


def worst_code(results: Sequence[PlanResult]) -> int:
    """The exit code of the whole command. A signal's code outranks any verdict's."""
    codes = {result.exit_code for result in results}
    return max(codes - set(_WORST_FIRST), default=0) or min(codes, key=_WORST_FIRST.index)


def results_line(results: Sequence[PlanResult]) -> str:
    counts = Counter(result.verdict for result in results)
    words = {
        "pass": "passed",
        "fail": "failed",
        "inconclusive": "inconclusive",
        NO_VERDICT: "with no verdict",
    }
    parts = (f"{counts[verdict]} {word}" for verdict, word in words.items() if counts[verdict])
    return f"{count_of(len(results), 'plan')}: {', '.join(parts)}."


def results_table(results: Sequence[PlanResult]) -> TextTable:
    def row(result: PlanResult) -> list[str]:
        figures = ["-"] * 4
        if summary := result.summary:
            failed = sum(summary.outcomes[outcome] for outcome in FAILED)
            counts = (summary.scheduled, summary.outcomes[Outcome.WRONG], failed)
            figures = [*(f"{n:,}" for n in counts), percentile_cells(summary.latency_ms)[1]]
        more = f" (and {len(result.reasons) - 1} more)" if len(result.reasons) > 1 else ""
        name = result.name + (verdict_caveat(summary) if summary else "")
        return [result.verdict, name, *figures, "".join(result.reasons[:1]) + more]

    columns = ["verdict", "plan", "requests", "wrong", "errors", "P95", "why"]
    return TextTable(columns, [row(result) for result in results])
