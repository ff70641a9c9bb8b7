"""`consistent: true`: compares an answer with the one that the same input got alone."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stagestorm.masking import Secrets
from stagestorm.plan.cases import Turn
from stagestorm.plan.checks import Check
from stagestorm.plan.plain_data import ABSENT, UNREAD, lookup, path_parts, show, snapshot

TurnEnding = Literal["answered", "degraded", "blocked"]

_VOLATILE_KEY = re.compile(
    r"(^|[._])((uu)?id|time(stamp)?|ts|at|ms|seconds|created|date|duration|elapsed|latency|took)$"
    r"|[a-z](Id|At|Ms|Time)$"
)
_VOLATILE_TEXT = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d\d:\d\d:\d\d")
_CONTEXT_CHARACTERS = 80


class Difference(NamedTuple):
    path: str
    alone: Any
    now: Any


@dataclass
class TurnBaseline:
    """The answer that one turn got when it was sent alone."""

    request: int
    ending: TurnEnding
    values: dict[str, Any]
    """A snapshot for each dotted path that is to be compared."""
    varies: list[str] = field(default_factory=list)
    """The paths at which a second call alone differed."""

    @classmethod
    def of(
        cls, turn: Turn, whole: bool, request: int, ending: TurnEnding, output: Any
    ) -> "TurnBaseline":
        paths = [
            *consistent_paths(turn.expect, True),
            *consistent_paths(turn.expect_degraded or {}, True),
        ]
        return cls(request, ending, snapshots(output, ["", *paths] if whole else paths))

    def differences(
        self, request: int, values: Mapping[str, Any], ignored: list[str]
    ) -> Iterator[Difference]:
        """Where the snapshots of another request's answer differ from these."""
        for path, value in values.items():
            alone = _renumbered(self.values.get(path, ABSENT), self.request, request)
            yield from differences(alone, value, path, ignored)


Baselines = Mapping[int, str]
"""The baselines of each case's turns, as JSON, which is small and cannot be changed."""


def encoded(baselines: list[TurnBaseline]) -> str:
    return json.dumps([vars(baseline) for baseline in baselines])


def decoded(text: str) -> list[TurnBaseline]:
    return [TurnBaseline(**fields) for fields in json.loads(text)]


def consistent_paths(checks: Mapping[str, Check], consistent: bool) -> list[str]:
    """The dotted paths that say `consistent: true`, or those that say `consistent: false`."""
    return [".".join(path_parts(p)) for p, c in checks.items() if c.consistent is consistent]


def ignored_paths(turn: Turn) -> list[str]:
    return consistent_paths(turn.expect, False)


def snapshots(output: Any, paths: list[str]) -> dict[str, Any]:
    found = ((path, lookup(output, path_parts(path))) for path in paths)
    return {path: snapshot(value) for path, value in found if value is not ABSENT}


def _renumbered(data: Any, old: int, new: int) -> Any:
    """The snapshot of request `old`, as request `new` should have it."""
    if isinstance(data, str):
        return data.replace(str(old), str(new))
    if isinstance(data, dict):
        return {_renumbered(key, old, new): _renumbered(v, old, new) for key, v in data.items()}
    if isinstance(data, list):
        return [_renumbered(item, old, new) for item in data]
    return new if data == old else data


def differences(alone: Any, now: Any, path: str, ignored: Collection[str]) -> Iterator[Difference]:
    """Where two snapshots differ, in the order of the first. The whole answer's path is ''."""
    if path in ignored:
        return
    if type(alone) is type(now) and isinstance(alone, dict | list):
        left, right = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (alone, now))
        for key in left | right:
            below = f"{path}.{key}" if path else str(key)
            yield from differences(left.get(key, ABSENT), right.get(key, ABSENT), below, ignored)
    elif not _same(alone, now):
        yield Difference(path, alone, now)


def _same(alone: Any, now: Any) -> bool:
    """True is not 1, and NaN is NaN."""
    if isinstance(alone, bool) != isinstance(now, bool) or alone == UNREAD:
        return False
    return bool(alone == now or (alone != alone and now != now))


def looks_volatile(difference: Difference) -> bool:
    """Whether the value is most likely a time or an id, which is expected to vary."""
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
    """Both values, cut around the first difference. Masking comes first, so no secret is split."""
    alone, now = (secrets.mask(show(value)) for value in (difference.alone, difference.now))
    unequal = (index for index, (a, b) in enumerate(zip(alone, now, strict=False)) if a != b)
    start = max(0, next(unequal, min(len(alone), len(now))) - _CONTEXT_CHARACTERS)
    end, lead = start + 2 * _CONTEXT_CHARACTERS, "…" if start else ""
    alone, now = (lead + text[start:end] + "…" * (len(text) > end) for text in (alone, now))
    return alone, now
