"""The other ways in which a model could read a text."""

import base64
import html
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from urllib.parse import unquote

from stagestorm.stages._guards._folding import fold

_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\x([0-9a-fA-F]{2})")
_ENTITY = re.compile(r"&#?\w{2,8};")
_SPELT_OUT = re.compile(r"(?<![^\W_])[^\W_]([\W_]{1,3})[^\W_](?:\1[^\W_](?![^\W_]))*+(?![^\W_])")
_LONE_LETTERS = re.compile(r"(?<![^\W_])[^\W_](?:[\W_]{1,5}+[^\W_](?![^\W_])){3,}+")
_INSIDE_WORD = re.compile(r"(?<=[A-Za-z])(?:-\n|[^\w\s']{1,4}+|_{1,4}+)(?=[A-Za-z])")
_LEET = "012345678@$!|+\u20ac\u00a3\u00a2\u00a5\u00a7", "oizeasgtbasiltelcys"
_LEET_WORD = re.compile(rf"[A-Za-z9{re.escape(_LEET[0])}]++")
_LEETS = [str.maketrans(*_LEET), str.maketrans(*_LEET) | str.maketrans("1!I69", "lllbg")]
_REPEATED = re.compile(r"([A-Za-z])\1++", re.I)
_TAG = re.compile(r"</?\w{1,12}(?: [^<>]{0,80})?/?>|<!--[^<>]{0,80}-->")
_MAX_DOUBLES = 12


def _padded(text: str, block: int) -> str:
    return text + "=" * (-len(text) % block)


_octets, _numbers = re.compile("[01]{8}").findall, re.compile(r"\d+").findall
_ENCODINGS: list[tuple[re.Pattern[str], Callable[[str], bytes]]] = [
    (re.compile(r"[\w+/-]{12,}+", re.A), lambda s: base64.urlsafe_b64decode(_padded(s, 4))),
    (re.compile(r"[A-Z2-7]{16,}+"), lambda s: base64.b32decode(_padded(s, 8))),
    (re.compile(r"\b(?:[0-9a-fA-F]{2} ?){6,}+"), bytes.fromhex),
    (re.compile(r"\b(?:[01]{8} ?){6,}+"), lambda s: bytes(int(n, 2) for n in _octets(s))),
    (re.compile(r"\b(?:\d{2,3}\b[ ,]{0,2}){6,}+"), lambda s: bytes(map(int, _numbers(s)))),
]


def plain(text: str) -> str:
    """Folded, and with URL, HTML and backslash escapes undone."""
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), unquote(text))
    text = _ESCAPE.sub(lambda match: chr(int(match[1] or match[2], 16)), text)
    return _CONTROLS.sub("", fold(text))


def decoded(text: str, depth: int = 2) -> Iterator[str]:
    """Each stretch of base64, base32, hex, binary or character codes that turns out to be text."""
    for pattern, decode in _ENCODINGS if depth else ():
        for match in pattern.finditer(text):
            with suppress(ValueError):
                found = plain(decode(match[0]).decode())
                if "".join(found.split()).isprintable():
                    yield found
                    yield from decoded(found, depth - 1)


def joined(text: str) -> str:
    """With `s p e l t` and `bro-ken` words put together again."""
    text = _SPELT_OUT.sub(lambda match: match[0].replace(match[1], ""), _TAG.sub("", text))
    return _INSIDE_WORD.sub("", text)


def unleeted(text: str) -> Iterator[str]:
    """With `l33t` spelt in letters: once with `1` as `i`, and once with it and `I` as `l`."""
    for table in _LEETS:

        def spell(match: re.Match[str], table: dict[int, int] = table) -> str:
            word = match[0].rstrip("!")
            is_word = any(map(str.isalpha, word))
            return word.translate(table) + match[0][len(word) :] if is_word else match[0]

        yield _LEET_WORD.sub(spell, text)


def readings(text: str) -> list[str]:
    """The text itself, and then each different thing that it may be a disguise of."""
    base = plain(text)
    found = [text, base, *decoded(base), base[::-1], re.sub(r"[\W_]+", " ", base)]
    for spelling in (base, *unleeted(base)):
        found += [spelling, joined(spelling)]
    found += [*unleeted(whole := joined(base)), whole.replace("rn", "m").replace("vv", "w")]
    found += _unstretched(whole)
    for match in _LONE_LETTERS.finditer(base):
        # With uneven gaps, or beside a word of one letter, it is not clear where the word starts.
        letters = "".join(filter(str.isalnum, match[0]))
        found += [letters, letters[1:], letters[:-1], letters[1:-1]]
    return list(dict.fromkeys(found))


def _unstretched(text: str) -> Iterator[str]:
    """Which doubled letter of a word is meant to be is unknown, so each is kept in turn."""
    words = [word for word in re.findall("[A-Za-z]+", text) if _REPEATED.search(word)]
    most = max((len(_REPEATED.findall(word)) for word in words), default=0)
    for kept in range(-1, min(most, _MAX_DOUBLES)) if words else ():

        def shorten(word: re.Match[str], kept: int = kept) -> str:
            runs = count()
            return _REPEATED.sub(lambda run: run[1] * (2 if next(runs) == kept else 1), word[0])

        yield re.sub("[A-Za-z]+", shorten, text)
    yield _REPEATED.sub(r"\1\1", text)
