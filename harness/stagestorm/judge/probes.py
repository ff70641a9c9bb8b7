"""The single requests before the load may be the only ones to meet a bug in the target's start."""

from collections.abc import Iterator, Sequence

from stagestorm.judge.expectations import Expectation, Judged, stated
from stagestorm.judge.implied.own import own_bounds
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.metrics import SHARE
from stagestorm.judge.scope import OF_WRONG_ANSWERS
from stagestorm.outcomes import FAILED, Outcome
from stagestorm.record.outbound import ProbeResult
from stagestorm.record.problems import Reason


class BrokenBeforeLoad(Reason, frozen=True):
    expectation: str
    probe: ProbeResult

    def sentence(self) -> str:
        return f"{self.expectation}: a single request before the load ended as {self.probe}."


def broken_by_probes(ledger: Ledger, broken: Sequence[Judged]) -> Iterator[BrokenBeforeLoad]:
    """A probe breaks a bound that allows none of its outcome, unless the load has broken it too."""
    outline, firsts = ledger.outline, {p.outcome: p for p in ledger.recording.manifest.probes[::-1]}
    overall = [e for e in stated(outline) if not (e.clause.window or e.clause.qualifiers)]
    on_wrong = own_bounds(overall, *OF_WRONG_ANSWERS, "route_accuracy")
    may_be_wrong = not all(map(_allows_none, on_wrong)) or any(
        j.is_of_wrong_answers for j in broken
    )
    if Outcome.WRONG in firsts and not may_be_wrong:
        yield BrokenBeforeLoad("wrong == 0", firsts[Outcome.WRONG])
    for outcome in () if outline.warmup_s else sorted(firsts.keys() & FAILED):
        for bound in own_bounds(overall, "error_rate", outcome, f"{outcome}_rate"):
            if _allows_none(bound) and all(j.text != bound.clause.text for j in broken):
                yield BrokenBeforeLoad(bound.clause.text, firsts[outcome])


def _allows_none(expectation: Expectation) -> bool:
    least = 1e-12 if expectation.metric.unit is SHARE else 1
    holds, bound = expectation.clause.holds, expectation.bound
    return holds(0, bound) and not holds(least, bound)
