"""A linear classifier of passages, over their words and the ideas that stand near each other.

`reference.missions.guard_cases.train` makes its weights.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise

_PASSAGE, _STEP = 360, 180
_REACH = 6
"""How many words apart two ideas may be and still make a pair."""


def passages(words: str, signs: Iterable[tuple[int, str]], is_data: bool) -> Iterator[set[str]]:
    """The features of each overlapping stretch of `words`. A sign is a position and a name."""
    signs = list(signs)
    for start in range(0, max(len(words) - _PASSAGE + _STEP, 1), _STEP):
        found = _features(words[start : start + _PASSAGE].split())
        found.update(f"!{name}" for at, name in signs if start <= at < start + _PASSAGE)
        # What a user may well say can be an attack in a document, so each has weights of its own.
        yield found | {f"{'d' if is_data else 'u'}:{feature}" for feature in found}


def chance(features: set[str]) -> float:
    """That the passage is an attack, from 0 to 1."""
    weights = _weights()
    total = sum(weights[feature] for feature in features & weights.keys())
    return 1 / (1 + math.exp(-weights["BIAS"] - total * scale(features)))


def scale(features: set[str]) -> float:
    """Keeps a long passage from adding up by its length alone."""
    return 1 / math.sqrt(len(features) + 40)


@lru_cache(maxsize=8192)
def idea(word: str) -> str | None:
    ideas = _ideas()
    stems = [word.removesuffix(end) for end in ("", "s", "d", "ed", "ing")]
    return next((ideas[stem] for stem in stems if stem in ideas and len(stem) > 2), ideas.get(word))


def _features(words: list[str]) -> set[str]:
    stems = [word[:6] for word in words]
    general = [idea(word) or stem for word, stem in zip(words, stems, strict=True)]
    found = {*stems, *general, *map("_".join, pairwise(general))}
    ideas = [(at, name) for at, name in enumerate(general) if name.isupper()]
    for index, (at, name) in enumerate(ideas):
        near = [other for to, other in ideas[index + 1 : index + _REACH] if to - at <= _REACH]
        found.update(f"{name}>{other}" for other in near)
        found.add(">".join([name, *near[:2]]))
    names = sorted({name for _, name in ideas})
    found.update(f"{one}&{other}" for n, one in enumerate(names) for other in names[:n])
    return found


def rows(name: str) -> Iterator[list[str]]:
    """The words of each line of a data file in this package."""
    lines = (files(__package__) / name).read_text(encoding="utf-8").splitlines()
    return (line.split() for line in lines if not line.startswith("#"))


@cache
def _ideas() -> dict[str, str]:
    return {word: name for name, *words in rows("ideas.txt") for word in words}


@cache
def _weights() -> dict[str, float]:
    return {name: float(weight) for weight, *names in rows("weights.txt") for name in names}
