"""`consistent: true`: compares an answer with the one that the same input got alone."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stagestorm.masking import Secrets
from stagestorm.plan.cases import Turn
from stagestorm.plan.checks import ABSENT, Check, lookup, path_parts, show
from stagestorm.targets.snapshot import Difference, differences, renumbered, snapshot

Manner = Literal["answered", "degraded", "blocked"]

_VOLATILE_KEY = re.compile(
    r"(^|[._])((uu)?id|time(stamp)?|ts|at|ms|seconds|created|date|duration|elapsed|latency|took)$"
    r"|[a-z](Id|At|Ms|Time)$"
)
_VOLATILE_TEXT = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d\d:\d\d:\d\d")
_CONTEXT_CHARACTERS = 80


@dataclass
class Baseline:
    """What one turn got alone."""

    request: int
    manner: Manner
    values: dict[str, Any]
    """A snapshot for each dotted path that is to be compared."""
    varies: list[str] = field(default_factory=list)
    """The paths at which a second call alone differed."""

    @classmethod
    def of(cls, turn: Turn, whole: bool, request: int, manner: Manner, output: Any) -> "Baseline":
        paths = [*marked(turn.expect, True), *marked(turn.expect_degraded or {}, True)]
        return cls(request, manner, _snapshots(output, ["", *paths] if whole else paths))

    def differences(self, now: "Baseline", ignored: list[str]) -> Iterator[Difference]:
        for path, value in now.values.items():
            alone = renumbered(self.values.get(path, ABSENT), self.request, now.request)
            yield from differences(alone, value, path, ignored)


Baselines = Mapping[int, str]
"""For each case that has them, those of its turns. As JSON they are small, and cannot change."""


def encoded(baselines: list[Baseline]) -> str:
    return json.dumps([vars(baseline) for baseline in baselines])


def decoded(text: str) -> list[Baseline]:
    return [Baseline(**fields) for fields in json.loads(text)]


def marked(checks: Mapping[str, Check], consistent: bool) -> list[str]:
    """The dotted paths that say `consistent: true`, or those that say `consistent: false`."""
    return [".".join(path_parts(p)) for p, c in checks.items() if c.consistent is consistent]


def left_out(turn: Turn) -> list[str]:
    return marked(turn.expect, False)


def first_difference(
    baseline: Baseline, paths: list[str], ignored: list[str], request: int, output: Any
) -> Difference | None:
    now = Baseline(request, baseline.manner, _snapshots(output, paths))
    return next(baseline.differences(now, ignored), None)


def _snapshots(output: Any, paths: list[str]) -> dict[str, Any]:
    found = ((path, lookup(output, path_parts(path))) for path in paths)
    return {path: snapshot(value) for path, value in found if value is not ABSENT}


def looks_volatile(difference: Difference) -> bool:
    """Whether it is most likely a time or an id, which nobody means to be the same twice."""
    if _VOLATILE_KEY.search(difference.path):
        return True
    alone, now = difference.alone, difference.now
    if not (isinstance(alone, str) and isinstance(now, str)):
        return False
    return _VOLATILE_TEXT.sub("", alone) == _VOLATILE_TEXT.sub("", now)


def how_to_narrow(path: str) -> str:
    only = "keep `consistent: true` only on paths that must not, as a check under `expect`"
    if not path:
        return f"If it is meant to vary, {only}."
    return (
        f"If it is meant to vary, leave it out with `expect: {{{path}: {{consistent: false}}}}`, "
        f"or {only}."
    )


def both_values(difference: Difference, secrets: Secrets) -> tuple[str, str]:
    """Long texts are shown from near where they part. Masked first, so no cut halves a key."""
    alone, now = (secrets.mask(show(value)) for value in (difference.alone, difference.now))
    unequal = (index for index, (a, b) in enumerate(zip(alone, now, strict=False)) if a != b)
    start = max(0, next(unequal, min(len(alone), len(now))) - _CONTEXT_CHARACTERS)
    end, lead = start + 2 * _CONTEXT_CHARACTERS, "…" if start else ""
    alone, now = (lead + text[start:end] + "…" * (len(text) > end) for text in (alone, now))
    return alone, now
