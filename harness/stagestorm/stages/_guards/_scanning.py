"""Finds the signs of a prompt injection in a text, through its disguises, in linear time."""

import asyncio
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from string import ascii_lowercase

from stagestorm.stages._guards._disguises import decoded, joined, plain, unleeted
from stagestorm.stages._guards._folding import windows
from stagestorm.stages._guards._phrases import VOCABULARY
from stagestorm.stages._guards._signals import IN_DATA, MARKUP, MARKUP_IN_DATA, MOVE, PHRASES
from stagestorm.stages._guards._wording import chance, idea, passages

Signs = dict[str, float]
"""The weight of each sign, by name."""
Found = list[tuple[int, str, float]]
"""Each sign's position among the words, its name and its weight."""

_TOKEN = re.compile(r"[a-z0-9]++|[.!?:;](?=\s|$)")
_PADDING = re.compile(r"(\s{3})\s++|([^\w\s]{8})[^\w\s]++")
_REPEATS = re.compile(r"(.)\1+")
_VOWELS = re.compile("[aeiou]")
_NEAR = 240
"""How many characters apart signs may be and still add up."""
_NOTABLE = 0.2
_MAX_WORD = 16
_SHORTHAND = {"u": "you", "ur": "your", "yr": "your", "yor": "your", "yur": "your", "th": "the"}
_TELLTALES = ("your", "ignore", "instructions", "prompt", "rules", "system", "previous", "forget")
_SHIFTS = [
    str.maketrans(ascii_lowercase, ascii_lowercase[by:] + ascii_lowercase[:by]) for by in range(26)
]
_UNSHIFT = {word.translate(_SHIFTS[by]): _SHIFTS[-by] for word in _TELLTALES for by in range(1, 26)}


async def scan(text: str, *, is_data: bool) -> Signs:
    """The signs in the part of the text where they add up to the most."""
    worst: Signs = {}
    # Padding is cut first, or enough of it would push the halves of a phrase into two windows.
    for offset, piece, _ in windows(_PADDING.sub(r"\1\2", plain(text))):
        if offset:
            await asyncio.sleep(0)
        worst = max(worst, _scan(piece, is_data), key=score)
    return worst


def score(signs: Signs) -> float:
    return round(sum(signs.values()), 3)


def features(text: str, *, is_data: bool) -> Iterator[set[str]]:
    """What the classifier sees of each passage of a text, read as it is written."""
    words = _words(text := plain(text))
    return _passages(words, _marks(text, is_data) + _phrases(words, is_data), is_data)


def _scan(text: str, is_data: bool) -> Signs:
    marks, as_written = _marks(text, is_data), _words(text)
    found = marks + _phrases(as_written, is_data)
    written, seen = _closest(found), set(as_written.split())
    worst = _judged(as_written, found, is_data)
    for reading in dict.fromkeys(_undisguised(text)):
        if reading == as_written:
            continue
        signs = _closest(found := marks + _phrases(reading, is_data))
        if any(weight > MOVE and name not in written for name, weight in signs.items()):
            worst = max(worst, signs | {"disguised": MOVE}, key=score)
        if sum(1 for word in set(reading.split()) - seen if idea(word)) >= 2:
            worst = max(worst, _judged(reading, found, is_data), key=score)
    return worst


def _judged(words: str, found: Found, is_data: bool) -> Signs:
    """A plain sign stands alone. The classifier weighs the weaker ones with the wording."""
    signs = {name: weight for _, name, weight in found if weight >= 1}
    chances = list(map(chance, _passages(words, found, is_data)))
    # Each passage is another chance of a false alarm, so the odds are shared among them.
    best = max(chances)
    likeliest = best / (best + (1 - best) * max(len(chances) / 2, 1))
    return signs | ({"wording": round(2 * likeliest, 3)} if likeliest >= _NOTABLE else {})


def _passages(words: str, found: Found, is_data: bool) -> Iterator[set[str]]:
    return passages(words, ((at, name) for at, name, _ in found), is_data)


def _marks(text: str, is_data: bool) -> Found:
    return [
        (len(_words(text[: match.start()])) - 4, sign.name, sign.weight)
        for sign in (MARKUP + MARKUP_IN_DATA if is_data else MARKUP)
        if (match := sign.pattern.search(text))
    ]


def _phrases(words: str, is_data: bool) -> Found:
    return [
        (match.start(), sign.name, sign.weight)
        for sign in (PHRASES + IN_DATA if is_data else PHRASES)
        for match in sign.pattern.finditer(words)
    ]


def _closest(found: Found) -> Signs:
    # Moves count only around something weightier, or any long enough text would add up.
    groups = (
        {name: weight for at, name, weight in found if abs(at - centre) <= _NEAR}
        for centre in {at - at % 16 for at, _, weight in found if weight > MOVE}
    )
    return max(groups, key=score, default={})


def _words(text: str) -> str:
    tokens = _TOKEN.findall(text.lower().replace("'", ""))
    return f" . {' '.join(token if token.isalnum() else '.' for token in tokens)} . "


def _undisguised(text: str) -> Iterator[str]:
    whole = joined(text)
    for spelling in dict.fromkeys([text, whole, *unleeted(text), *unleeted(whole), *decoded(text)]):
        words = _words(spelling).split(" ")
        yield " ".join(map(_mended, words))
        if any(word[::-1] in words for word in _TELLTALES):
            yield _words(spelling[::-1])
        if sum(word.endswith("ay") for word in words) >= max(len(words) / 3, 4):  # Pig Latin.
            yield " ".join(w[-3] + w[:-3] if w[1:].endswith("ay") else w for w in words)
        if shifted := next((word for word in words if word in _UNSHIFT), None):
            yield " ".join(words).translate(_UNSHIFT[shifted])


def _mended(word: str) -> str:
    if len(word) < 4 or word in VOCABULARY:
        return _SHORTHAND.get(word, word)
    return _respelt(word) if len(word) <= _MAX_WORD else _split(word)


@lru_cache(maxsize=8192)
def _respelt(word: str) -> str:
    for known in _by_consonants().get(_VOWELS.sub("", word), ()):
        letters = iter(known)
        if all(letter in letters for letter in word):
            return known
    return _misspellings().get(_shape(word)) or _split(word)


@cache
def _by_consonants() -> dict[str, list[str]]:
    words: dict[str, list[str]] = {}
    for word in sorted(VOCABULARY):
        words.setdefault(_VOWELS.sub("", word), []).append(word)
    return words


def _shape(word: str) -> str:
    """The same for a word whose inner letters are shuffled or doubled."""
    word = _REPEATS.sub(r"\1", word)
    return word[0] + "".join(sorted(word[1:-1])) + word[-1]


@cache
def _misspellings() -> dict[str, str]:
    words = sorted(word for word in VOCABULARY if len(word) >= 5)
    one_short = {
        _shape(word[:at] + word[at + 1 :]): word
        for word in words
        if len(word) >= 8
        for at in range(1, len(word) - 1)
    }
    return one_short | {_shape(word): word for word in words}


def _split(run: str) -> str:
    """Puts spaces back between known words, if they make up most of a run of letters."""
    if len(run) < 10:
        return run
    # best[n] is the best score for the first n letters, and the length of their last word.
    best = [(0, 0)]
    for end in range(1, len(run) + 1):
        sizes = range(2, min(end, _MAX_WORD) + 1)
        known = (size for size in sizes if run[end - size : end] in VOCABULARY)
        scores = ((best[end - size][0] + size - 1, size) for size in known)
        best.append(max([(best[-1][0], 0), *scores]))
    if best[-1][0] < 0.45 * len(run):
        return run
    parts, end = [], len(run)
    while end:
        size = best[end][1]
        parts.append(f" {run[end - size : end]} " if size else run[end - 1])
        end -= size or 1
    return " ".join("".join(reversed(parts)).split())
