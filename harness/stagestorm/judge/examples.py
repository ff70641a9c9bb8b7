"""Picks the requests that show best what went wrong."""

import math
from collections.abc import Sequence

import numpy as np

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.slips import real_spans
from stagestorm.judge.summary import Example
from stagestorm.outcomes import Outcome

_MOST = 10
# A fault's first victim may end a moment before the injection is confirmed.
CONFIRMING_S = 0.05


def examples(ledger: Ledger, outcomes: Sequence[Outcome]) -> list[Example]:
    """The first request of each of the commonest groups with one outcome, kind and stage."""
    recording = ledger.recording
    ids, sizes = _commonest(ledger, outcomes)
    full = recording.full_requests(ids)
    real = ledger.once(real_spans)
    found = []
    for request, size in zip(ids, sizes, strict=True):
        text = {key: value for key, value in full.loc[request].items() if isinstance(value, str)}
        due_s, ended_s = float(ledger.due_s[request]), float(ledger.ended_s[request])
        ended_s = due_s if math.isnan(ended_s) else ended_s
        found.append(
            Example(
                count=int(size),
                outcome=text["outcome"],
                kind=text.get("kind"),
                stage=text.get("stage"),
                request=request,
                due_s=due_s,
                faults=[
                    name
                    for name, spans in real.items()
                    if any(start - CONFIRMING_S <= ended_s and due_s <= end for start, end in spans)
                ],
                message=text.get("message"),
                input=text.get("input"),
                expected=text.get("expected"),
                got=text.get("got"),
            )
        )
    return found


def _commonest(ledger: Ledger, outcomes: Sequence[Outcome]) -> tuple[list[int], list[int]]:
    """The first request of each group, and the group's size."""
    if not (among := ledger.ended_in(outcomes)).any():
        return [], []
    group = np.zeros(np.count_nonzero(among), dtype=np.int64)
    for labels in (ledger.outcome, ledger.kind, ledger.recording.labels("stage")):
        group *= len(labels.categories) + 1
        group += labels.codes[among]
    _, firsts, sizes = np.unique(group, return_index=True, return_counts=True)
    order = np.lexsort((firsts, -sizes))[:_MOST]
    return np.flatnonzero(among)[firsts[order]].tolist(), sizes[order].tolist()
