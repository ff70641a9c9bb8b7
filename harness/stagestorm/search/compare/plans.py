"""The keys in which the runs' plans differ. Values are never shown, as they may be private."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from stagestorm.errors import SetupError
from stagestorm.plan.document import parse_yaml
from stagestorm.search.compare.caveats import listed
from stagestorm.search.compare.digest import Digest

# Repeats are expected to differ in the seed, and a closed loop decides how many it schedules.
_NATURAL = ("seed", "scheduled")


def plan_warnings(a: Sequence[Digest], b: Sequence[Digest]) -> Iterator[str]:
    runs = [*a, *b]
    try:
        texts = [(run.folder / "plan.yaml").read_text(encoding="utf-8") for run in runs]
        parsed = {text: parse_yaml(text, None).data for text in set(texts)}
        plans = [parsed[text] for text in texts]
    except (OSError, UnicodeError, SetupError):
        plans = [msgspec.to_builtins(run.manifest.plan) for run in runs]
    of_a, of_b = plans[: len(a)], plans[len(a) :]
    for what, keys in (
        ("The plans of A and B differ", _differing([of_a[0], of_b[0]])),
        ("The plans within A differ", _differing(of_a)),
        ("The plans within B differ", _differing(of_b)),
    ):
        if keys:
            yield f"{what} in: {listed(keys)}."
    if len({run.manifest.proxy for run in runs}) > 1:
        yield "The runs did not all use the same proxy."


def _differing(plans: Sequence[Any]) -> list[str]:
    keys = dict.fromkeys(key for plan in plans[1:] for key in _between(plans[0], plan, ""))
    return [key or "everything" for key in keys if key not in _NATURAL]


def _between(one: Any, other: Any, path: str) -> Iterator[str]:
    if isinstance(one, dict) and isinstance(other, dict):
        for key in {**one, **other}:
            yield from _between(one.get(key), other.get(key), f"{path}.{key}" if path else str(key))
    elif (
        isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other)
    ):
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from _between(pair[0], pair[1], f"{path}[{index}]")
    elif one != other:
        yield path
