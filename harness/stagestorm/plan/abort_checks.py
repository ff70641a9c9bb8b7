"""Finds an `abort` condition that a healthy target meets, as one written like an expectation is."""

import math

from stagestorm.judge.expectations import Expectation
from stagestorm.judge.grammar import Clause
from stagestorm.judge.metrics import COUNT, PER_SECOND, SHARE

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MORE_IS_BETTER = ("ok", "ok_rate", "goodput", "qps", "route_accuracy")


def why_it_always_aborts(clause: Clause, peak_per_s: float | None) -> str | None:
    expectation = Expectation.of(clause)
    healthy, bound = _when_healthy(expectation, peak_per_s), expectation.bound
    if healthy is not None and clause.holds(healthy, bound):
        op = _OPPOSITE.get(clause.op) or ("<" if healthy else ">")
        named = ", ".join(f"{kind}={name}" for kind, name in clause.qualifiers.items())
        fix = f"{clause.metric}{named and f'({named})'} {op} {clause.value}"
        # The opposite of `wrong >= 0` can never be true.
        advice = f", as in '{fix}'" if bound or op in (">", "<=") else ""
        return (
            "is true of a healthy target, so it would stop every good run. An abort condition "
            f"says what is bad{advice}. What must hold goes under expect."
        )
    if expectation.metric.unit is COUNT and clause.holds(0, bound):
        return "is true from the start, as a count begins at zero. Use a rate, such as goodput."
    return None


def _when_healthy(expectation: Expectation, peak_per_s: float | None) -> float | None:
    """The metric's value at best. None if that depends on what the cases are meant to do."""
    clause, unit = expectation.clause, expectation.metric.unit
    name = clause.metric.lower()
    is_of_a_status = name.startswith(("ok", "status_"))
    if name.startswith(("blocked", "status_1", "status_3")) or (
        is_of_a_status and "tag" in clause.qualifiers
    ):
        return None
    if name in ("qps", "goodput") and unit is PER_SECOND:
        # A bound above what is scheduled is a limit on the load itself.
        return peak_per_s
    if name in _MORE_IS_BETTER or name.startswith(("status_2", "tokens_per_s")):
        return 1.0 if unit is SHARE else math.inf
    return 1.0 if name == "amplification" else 0.0
