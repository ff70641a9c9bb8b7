"""The single requests before the load may be the only ones to meet a bug in the target's start."""

from collections.abc import Iterator

from stagestorm.judge.expectations import Expectation, stated
from stagestorm.judge.implied.own import own_bounds
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import OF_WRONG_ANSWERS
from stagestorm.outcomes import FAILED, Outcome
from stagestorm.record.outbound import Probe
from stagestorm.record.problems import Reason


class BrokenBeforeLoad(Reason, frozen=True):
    expectation: str
    probe: Probe

    def sentence(self) -> str:
        return f"{self.expectation}: a single request before the load ended as {self.probe}."


def broken_by_probes(ledger: Ledger) -> Iterator[Reason]:
    """They break a bound that allows none of their outcome, where the load shows none."""
    expectations = stated(ledger.outline)
    for probe in {p.outcome: p for p in reversed(ledger.recording.manifest.probes)}.values():
        if ledger.ended_in([probe.outcome]).any():
            continue
        if probe.outcome is Outcome.WRONG:
            if all(
                map(_allows_none, own_bounds(expectations, *OF_WRONG_ANSWERS, "route_accuracy"))
            ):
                yield BrokenBeforeLoad("wrong == 0", probe)
        elif probe.outcome in FAILED and not ledger.outline.warmup_s:
            bounds = own_bounds(expectations, "error_rate", probe.outcome, f"{probe.outcome}_rate")
            for bound in bounds:
                if _allows_none(bound) and not (bound.clause.window or bound.clause.qualifiers):
                    yield BrokenBeforeLoad(bound.clause.text, probe)


def _allows_none(expectation: Expectation) -> bool:
    clause = expectation.clause
    is_count = not clause.metric.lower().endswith("_rate")
    one = 1 if is_count else 1e-12
    return clause.holds(0, expectation.bound) and not clause.holds(one, expectation.bound)
