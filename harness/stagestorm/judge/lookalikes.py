"""Refuses a bound that people would read in two ways."""

from stagestorm.judge.grammar import Clause
from stagestorm.judge.metrics import COUNT, PER_SECOND, Unit
from stagestorm.units import format_share


def refuse_two_readings(clause: Clause, unit: Unit, bound: float) -> None:
    """Raises ValueError, with each reading spelt out."""
    metric, value = clause.metric.lower(), clause.value

    def written(name: str, value: str) -> str:
        text = clause.text.replace(clause.metric, name, 1)
        before, op, after = text.partition(")") if clause.qualifiers else text.partition(name)
        return f"'{before}{op}{after.replace(clause.value, value, 1)}'"

    if metric == "goodput" and unit is PER_SECOND and value[-1].isdigit() and 0 < bound <= 100:
        share = format_share(bound if bound <= 1 else bound / 100)
        raise ValueError(
            f"{value} could be a share or a rate. Write {written(metric, share)} for a share of "
            f"the requests, or {written(metric, f'{value}/s')} for good answers a second."
        )
    if unit is COUNT and 0 < bound < 1:
        raise ValueError(
            f"{metric} is a count, and {value} looks like a share. Write "
            f"{written(f'{metric}_rate', format_share(bound))} for a share, or a whole number."
        )
