"""Whether the plan checks a stream whose text was not found. No verdict on it would be sound."""

from stagestorm.plan.cases import Turn
from stagestorm.plan.checks import path_parts, show
from stagestorm.targets.base import Answer


def why_unchecked(answer: Answer, turn: Turn, checks_the_whole: bool) -> str | None:
    checks = {**turn.expect, **(turn.expect_degraded or {})}
    paths = [path_parts(path) for path, check in checks.items() if check.checks_anything()]
    for place, event in (answer.unjoined or {}).items():
        if checks_the_whole or any(_overlap(place, path) for path in paths):
            where = f" at {'.'.join(place)}" if place else ""
            return (
                f"the text of the stream{where} was not found. Give its path as target.stream.text,"
                " or set target.stream.join to false if the events are not pieces of a text. One "
                f"is {show(event)}"
            )
    return None


def _overlap(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """As text, since a key may itself hold dots."""
    a, b = ("".join(f"{step}." for step in path) for path in (one, other))
    return a.startswith(b) or b.startswith(a)
