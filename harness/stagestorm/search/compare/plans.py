"""The keys in which the runs' plans differ. Values are never shown, as they may be private."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from stagestorm.errors import KeyPath, SetupError, key_text
from stagestorm.masking import MASK
from stagestorm.plan.document import parse_yaml
from stagestorm.plan.saving import fingerprint
from stagestorm.search.compare.caveats import listed
from stagestorm.search.compare.digest import Digest

# Repeats are expected to differ in the seed, and a closed loop decides how many it schedules.
_NATURAL = ("seed", "scheduled")


class _Filled(NamedTuple):
    """A value that was saved as a `${VAR}`."""

    fingerprint: str


def plan_warnings(a: Sequence[Digest], b: Sequence[Digest]) -> Iterator[str]:
    runs = [*a, *b]
    try:
        texts = [(run.folder / "plan.yaml").read_text(encoding="utf-8") for run in runs]
        parsed = {text: parse_yaml(text, None).data for text in set(texts)}
        plans = [
            _with_fingerprints(parsed[text], (), run.manifest.variables)
            for run, text in zip(runs, texts, strict=True)
        ]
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


def _with_fingerprints(data: Any, key: KeyPath, variables: Mapping[str, str]) -> Any:
    if not variables:
        return data
    if isinstance(data, dict):
        return {k: _with_fingerprints(item, (*key, k), variables) for k, item in data.items()}
    if isinstance(data, list):
        return [_with_fingerprints(item, (*key, i), variables) for i, item in enumerate(data)]
    return _Filled(variables[key_text(key)]) if key_text(key) in variables else data


def _differing(plans: Sequence[Any]) -> list[str]:
    keys = (key_text(key) for plan in plans[1:] for key in _between(plans[0], plan, ()))
    return [key or "everything" for key in dict.fromkeys(keys) if key not in _NATURAL]


def _between(one: Any, other: Any, key: KeyPath) -> Iterator[KeyPath]:
    if isinstance(one, _Filled) or isinstance(other, _Filled):
        marks = {
            v.fingerprint if isinstance(v, _Filled) else fingerprint(v, key) for v in (one, other)
        }
        # Of a secret, all that is known is that it was there.
        if None in (one, other) or (len(marks) > 1 and fingerprint(MASK, key) not in marks):
            yield key
    elif isinstance(one, dict) and isinstance(other, dict):
        for name in {**one, **other}:
            yield from _between(one.get(name), other.get(name), (*key, str(name)))
    elif (
        isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other)
    ):
        for index, pair in enumerate(zip(one, other, strict=True)):
            yield from _between(pair[0], pair[1], (*key, index))
    elif one != other:
        yield key
