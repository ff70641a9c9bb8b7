"""What a trial broke, less what its faults forged."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from stagestorm.judge.expectations import Expectation, Implied, Judged, stated
from stagestorm.judge.grammar import Clause
from stagestorm.judge.implied import own_bounds
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.metrics import COUNT, MS, PER_SECOND, SHARE, STATUS
from stagestorm.judge.reasons import broken_by_probes
from stagestorm.judge.routing import misrouted
from stagestorm.judge.scope import Mask
from stagestorm.judge.summary import Summary
from stagestorm.outcomes import Outcome, Verdict
from stagestorm.plan.checks import ABSENT, show
from stagestorm.plan.target import TARGET
from stagestorm.record.manifest import Outline
from stagestorm.search.explore.menu import HANGING
from stagestorm.search.explore.model import RECOVERY, WRONG, Fault, Symptom
from stagestorm.search.explore.places import Survey
from stagestorm.units import count_of

# A breach is clear if it is by this many requests or, of any other measure, by this share.
_CLEAR_REQUESTS, _CLEAR_SHARE = 3, 0.25
# A wait may be paid twice, as on connecting and then asking, with no blame to the target.
_WAITS = 2
_LIFTING_S = 0.2
_EMPTY = {*map(show, ("", [], {}, None, ABSENT))}
_MALFORMED = "<!>"


def symptoms_of(
    ledger: Ledger,
    summary: Summary,
    faults: Sequence[Fault],
    survey: Survey,
    healthy_headroom_s: float | None,
) -> tuple[list[Symptom], list[str]]:
    """Those that tell of the target, gravest first, and the names of those that do not."""
    wrong = wrong_answers(ledger)
    rows = ledger.recording.full_requests(np.flatnonzero(wrong).tolist())
    lifted_s = max((fault.end_s for fault in ledger.outline.faults), default=0.0) + _LIFTING_S
    forged = [
        row["due_s"] < lifted_s and any(_forges(fault, row, survey) for fault in faults)
        for _, row in rows.iterrows()
    ]
    real = rows[~np.array(forged, dtype=bool)]
    waits_s = sum(math.inf if f.type in HANGING else f.delay_ms / 1000 for f in faults)
    too_slow = healthy_headroom_s is not None and _WAITS * waits_s > healthy_headroom_s
    found: dict[str, Symptom] = {}
    aside: list[str] = []
    for expectation, judged in broken(ledger, summary):
        if judged.is_of_wrong_answers:
            if len(real):
                found[WRONG] = Symptom(WRONG, _example(real), len(real) >= _CLEAR_REQUESTS)
            else:
                aside.append(WRONG)
        elif expectation is None:
            if _is_a_symptom(judged, bool(faults)) and RECOVERY not in found:
                evidence = f"observed {judged.shown}"
                found[judged.text] = Symptom(judged.text, evidence, is_relapse=bool(faults))
        elif expectation.metric.after_fault:
            clear = judged.at_least or _is_clear(expectation, judged, summary)
            found[RECOVERY] = Symptom(RECOVERY, judged.note or f"it took {judged.shown}", clear)
        elif (
            any(forged)
            or (expectation.metric.unit is MS and too_slow)
            or (expectation.metric.unit is PER_SECOND and waits_s)
            or any(_sets_the_status(fault, expectation.clause, ledger.outline) for fault in faults)
        ):
            aside.append(judged.text)
        else:
            clear = _is_clear(expectation, judged, summary)
            found[judged.text] = Symptom(judged.text, f"observed {judged.shown}", clear)
    return sorted(found.values(), key=lambda s: (s.name != WRONG, s.name != RECOVERY)), aside


def symptoms_before_load(ledger: Ledger) -> list[Symptom]:
    """What the single requests broke."""
    return [
        Symptom(
            WRONG if early.probe.outcome is Outcome.WRONG else early.expectation,
            f"a single request before the load ended as {early.probe}",
        )
        for early in broken_by_probes(ledger, ())
    ]


def wrong_answers(ledger: Ledger) -> Mask:
    """Less the misroutes that a bound on `route_accuracy` is there to judge."""
    wrong = ledger.ended_in([Outcome.WRONG])
    allows_misroutes = own_bounds(stated(ledger.outline), "route_accuracy")
    return wrong & ~misrouted(ledger) if allows_misroutes else wrong


def _is_a_symptom(implied: Judged, has_faults: bool) -> bool:
    """A trial is too short for one request to be a rate, or a growing queue to be a backlog.

    Nor has a target failed to recover until a longer watch, with a stated bound, says so.
    """
    is_clear = round((implied.observed or 0.0) * implied.samples) >= _CLEAR_REQUESTS
    if has_faults:
        return implied.rule is Implied.FEW_ERRORS_AFTER_FAULTS and is_clear
    return implied.rule is Implied.FEW_ERRORS or (
        implied.rule is Implied.FEW_FALLBACKS and is_clear
    )


def headroom_s(ledger: Ledger, summary: Summary) -> float | None:
    gaps_s = (
        max(0.0, expectation.bound - judged.observed) / 1000
        for expectation, judged in zip(stated(ledger.outline), summary.expectations, strict=False)
        if expectation.metric.unit is MS
        and expectation.clause.op.startswith("<")
        and judged.observed is not None
    )
    return min(gaps_s, default=None)


def broken(ledger: Ledger, summary: Summary) -> Iterator[tuple[Expectation | None, Judged]]:
    """An implied expectation comes with None."""
    own = {expectation.clause.text: expectation for expectation in stated(ledger.outline)}
    for judged in summary.expectations:
        if judged.verdict is Verdict.FAIL:
            yield None if judged.implied else own[judged.text], judged


def _forges(fault: Fault, row: "pd.Series[str]", survey: Survey) -> bool:
    """Whether the check failed on the very thing that the fault spoiled."""

    def is_read(stage: str) -> bool:
        return f"{row['kind']}.".replace("[", ".").startswith(f"check:{stage}.")

    if fault.type == "http_malformed":
        return _MALFORMED in str(row["got"])
    if fault.type == "stage_empty" and fault.aim == "stage":
        return is_read(survey.stage_of.get(fault.place, fault.place))
    if fault.type in ("http_empty", "stage_empty") and row["got"] in _EMPTY:
        callers = (p.caller for p in survey.places if (p.aim, p.name) == (fault.aim, fault.place))
        stage = survey.stage_of.get(next(callers, ""))
        return stage is None or stage in survey.last or is_read(stage)
    return False


def _sets_the_status(fault: Fault, clause: Clause, outline: Outline) -> bool:
    """Whether the bound is on the statuses of the very calls that the fault answered or stopped."""
    status = STATUS.fullmatch(clause.metric.lower())
    counted = clause.qualifiers.get("dependency", TARGET if outline.remote else fault.place)
    if not status or (fault.aim, fault.place) != ("dependency", counted):
        return False
    return clause.op.startswith(">") or str(fault.status).startswith(status[1].rstrip("x"))


def _example(rows: pd.DataFrame) -> str:
    first = rows.sort_values("due_s").iloc[0]
    return (
        f"{count_of(len(rows), 'wrong answer')}. For {first['input']}, "
        f"expected {first['expected']}, and got {first['got']}"
    )


def _is_clear(expectation: Expectation, judged: Judged, summary: Summary) -> bool:
    by = abs((judged.observed or 0.0) - expectation.bound)
    if expectation.metric.unit is SHARE:
        return by * summary.scheduled >= _CLEAR_REQUESTS
    if expectation.metric.unit is COUNT:
        return by >= _CLEAR_REQUESTS
    return by >= _CLEAR_SHARE * abs(expectation.bound)
