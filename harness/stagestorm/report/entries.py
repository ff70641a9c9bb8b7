"""What became of each plan of a command, whether or not it came to a verdict."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from stagestorm.judge.summary import Summary
from stagestorm.outcomes import FAILED, ExitCode, Outcome
from stagestorm.record.manifest import FORMAT
from stagestorm.report.tables import Table, percentile_cells, verdict_caveat
from stagestorm.units import count_of

NO_VERDICT = "no verdict"
_WORST_FIRST = (ExitCode.FAIL, ExitCode.BAD_SETUP, ExitCode.INCONCLUSIVE, ExitCode.PASS)


@dataclass(frozen=True)
class Entry:
    """With no summary, the plan was refused, never reached, or cut short before it was judged."""

    name: str
    exit_code: int
    reasons: Sequence[str]
    summary: Summary | None = None
    folder: Path | None = None

    @classmethod
    def judged(cls, folder: Path, summary: Summary) -> "Entry":
        return cls(summary.name, summary.exit_code, summary.reasons, summary, folder)

    @property
    def verdict(self) -> str:
        return str(self.summary.verdict) if self.summary else NO_VERDICT

    def as_json(self) -> Any:
        if self.summary:
            # By way of its own encoder, which writes NaN as null.
            return msgspec.json.decode(msgspec.json.encode(self.summary))
        return {
            "format": FORMAT,
            "name": self.name,
            "verdict": None,
            "exit_code": self.exit_code,
            "reasons": list(self.reasons),
        }


def worst_code(entries: Sequence[Entry]) -> int:
    """A signal's code comes before any verdict's."""
    codes = {entry.exit_code for entry in entries}
    return max(codes - set(_WORST_FIRST), default=0) or min(codes, key=_WORST_FIRST.index)


def tally(entries: Sequence[Entry]) -> str:
    counts = Counter(entry.verdict for entry in entries)
    words = {
        "pass": "passed",
        "fail": "failed",
        "inconclusive": "inconclusive",
        NO_VERDICT: "with no verdict",
    }
    parts = (f"{counts[verdict]} {word}" for verdict, word in words.items() if counts[verdict])
    return f"{count_of(len(entries), 'plan')}: {', '.join(parts)}."


def entries_table(entries: Sequence[Entry]) -> Table:
    def row(entry: Entry) -> list[str]:
        figures = ["-"] * 4
        if summary := entry.summary:
            failed = sum(summary.outcomes[outcome] for outcome in FAILED)
            counts = (summary.scheduled, summary.outcomes[Outcome.WRONG], failed)
            figures = [*(f"{n:,}" for n in counts), percentile_cells(summary.latency_ms)[1]]
        more = f" (and {len(entry.reasons) - 1} more)" if len(entry.reasons) > 1 else ""
        name = entry.name + (verdict_caveat(summary) if summary else "")
        return [entry.verdict, name, *figures, "".join(entry.reasons[:1]) + more]

    columns = ["verdict", "plan", "requests", "wrong", "errors", "P95", "why"]
    return Table(columns, [row(entry) for entry in entries])
