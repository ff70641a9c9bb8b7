"""Code that holds an actor's event loop, and with it every other request there."""

import json
from collections import Counter
from collections.abc import Iterator

import pandas as pd

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.summary import Finding
from stagestorm.record.events import LOOP_BLOCKED
from stagestorm.units import count_of, format_ms

# A short stall or two may be a lazy import, or a cache being filled.
_FEWEST, _LONG_MS = 3, 1000.0
_MAX_CULPRITS = 3


def event_loop_blocked(ledger: Ledger) -> Iterator[Finding]:
    stalls = ledger.recording.read("events", where={"type": [LOOP_BLOCKED]})
    stalls = stalls[stalls["at_s"] >= ledger.outline.warmup_s]
    if stalls.empty:
        return
    stalls = stalls.assign(ms=pd.to_numeric(stalls["value"].astype(object), errors="coerce"))
    culprits = stalls.groupby("subject", observed=True)["ms"].agg(["count", "max", "sum"])
    culprits = culprits[(culprits["count"] >= _FEWEST) | (culprits["max"] >= _LONG_MS)]
    for culprit, held in culprits.nlargest(_MAX_CULPRITS, "sum").iterrows():
        place = _place(stalls.loc[stalls["subject"] == culprit, "data"])
        yield Finding(
            "event_loop_blocked",
            f"The event loop was blocked by {culprit} {count_of(int(held['count']), 'time')}, for "
            f"up to {format_ms(round(held['max']))} and {format_ms(round(held['sum']))} in all"
            f"{place}. Every other request in the actor waited. Move that work to a thread.",
        )


def _place(data: "pd.Series[str]") -> str:
    seen = (json.loads(text) for text in data.dropna())
    places = Counter(f"{where['file']}:{where['line']}" for where in seen if "file" in where)
    return f", mostly at {places.most_common(1)[0][0]}" if places else ""
