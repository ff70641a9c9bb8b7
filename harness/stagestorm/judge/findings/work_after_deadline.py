"""Work that goes on when nobody can use its result any more."""

from collections.abc import Iterator

import pandas as pd

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.summary import Finding
from stagestorm.record.events import WORK_LEFT
from stagestorm.units import count_of, format_ms

# Being cancelled takes a moment too.
_GRACE_MS = 100.0


def work_after_deadline(ledger: Ledger) -> Iterator[Finding]:
    if len(rows := ledger.recording.read("stages", where={"left_running": [True]})):
        deadline_s = ledger.due_s[rows["request"].to_numpy()] + ledger.outline.timeout_s
        # A stage that a sibling's failure left behind may still have ended in time.
        rows = rows.assign(over_ms=(rows["at_s"] - deadline_s) * 1000 + rows["duration_ms"])
        for stage, over_ms in rows.groupby("stage", observed=True)["over_ms"]:
            yield from _overran(f"Stage {stage}", over_ms)
    for function, values in ledger.events_of(WORK_LEFT).groupby("subject", observed=True)["value"]:
        over_ms = pd.to_numeric(values.astype(object), errors="coerce")
        yield from _overran(f"Function {function}", over_ms)


def _overran(what: str, over_ms: "pd.Series[float]") -> Iterator[Finding]:
    if len(late_ms := over_ms[over_ms > _GRACE_MS]):
        yield Finding(
            "work_after_deadline",
            f"{what} went on after its request's deadline {count_of(len(late_ms), 'time')}, for "
            f"up to {format_ms(round(late_ms.max()))} more. Give it a time limit of its own.",
        )
