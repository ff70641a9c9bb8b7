"""Rewrites Unicode's many ways to write a letter or a digit as the plain one."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

# Cyrillic, Greek, Armenian and phonetic letters that Unicode does not decompose.
_LOOK_ALIKES = {
    "a": "\u0430\u03b1\u0251",
    "b": "\u044c\u0432\u03b2",
    "c": "\u0441\u03f2\u03c2",
    "d": "\u0501",
    "e": "\u0435\u03b5\u0454\u04bd",
    "g": "\u0261\u0581",
    "h": "\u04bb\u0570\u043d",
    "i": "\u0456\u03b9\u0131\u0269",
    "j": "\u0458\u03f3",
    "k": "\u043a\u03ba",
    "l": "\u04cf",
    "m": "\u043c",
    "n": "\u0578\u03b7\u043f",
    "o": "\u043e\u03bf\u0585\u03c3",
    "p": "\u0440\u03c1",
    "q": "\u051b",
    "r": "\u0433",
    "s": "\u0455",
    "ss": "\u00df",
    "t": "\u0442\u03c4",
    "u": "\u057d\u03c5",
    "v": "\u03bd\u0475",
    "w": "\u051d\u03c9\u0461",
    "x": "\u0445\u03c7",
    "y": "\u0443\u03b3\u04af",
    "A": "\u0410\u0391",
    "B": "\u0412\u0392",
    "C": "\u0421",
    "E": "\u0415\u0395",
    "H": "\u041d\u0397",
    "I": "\u0406\u0399\u04c0",
    "J": "\u0408",
    "K": "\u041a\u039a",
    "M": "\u041c\u039c",
    "N": "\u039d",
    "O": "\u041e\u039f",
    "P": "\u0420\u03a1",
    "S": "\u0405",
    "T": "\u0422\u03a4",
    "X": "\u0425\u03a7",
    "Y": "\u0423\u03a5\u04ae",
    "Z": "\u0396",
    "'": "\u2018\u2019\u02bc",
    '"': "\u201c\u201d\u201e",
    "-": "\u2212",
    ".": "\u00b7\u2022\u2027\u2219\u3002\u30fb",
    "": "\u115f\u1160\u2800",  # Blank, though not classed as such.
}
_PLAIN = {odd: plain for plain, odds in _LOOK_ALIKES.items() for odd in odds}
_NAMED_LETTER = re.compile(
    r"(?:LATIN (?:SMALL |(?P<capital>CAPITAL ))?LETTER(?: [A-Z]{3,})*?"
    r"|REGIONAL INDICATOR SYMBOL LETTER) (?P<letter>[A-Z])(?: WITH .*| BAR| STROKE)?$"
)
_TAGS = range(0xE0020, 0xE007F)
"""Invisible copies of ASCII, which models read and people do not."""

_WINDOW, _MARGIN = 4096, 512


def fold(text: str) -> str:
    """Without accents, invisible characters, styled letters or look-alikes. Case is kept."""
    # One character at a time: normalising a whole text is quadratic in a run of combining marks.
    return text if text.isascii() else "".join(map(_fold_character, text))


@lru_cache(maxsize=8192)
def _fold_character(character: str) -> str:
    if ord(character) in _TAGS:
        return chr(ord(character) - 0xE0000)
    if (digit := unicodedata.digit(character, None)) is not None:
        return str(digit)
    parts = "".join(map(_fold_part, unicodedata.normalize("NFKD", character)))
    return parts[1] if re.fullmatch(r"\(\w\)", parts) else parts


def _fold_part(character: str) -> str:
    if character.isascii() or character in _PLAIN:
        return _PLAIN.get(character, character)
    category = unicodedata.category(character)
    if category in ("Cf", "Mn", "Me"):
        return ""
    if category == "Pd":
        return "-"
    if named := _NAMED_LETTER.search(unicodedata.name(character, "")):
        return named["letter"] if named["capital"] else named["letter"].lower()
    return character


@dataclass(frozen=True)
class Traced:
    """A rewritten text that knows where each of its characters came from."""

    text: str
    origins: Sequence[int]
    """An index into the original for each character, and then the original's length."""

    @classmethod
    def folded(cls, text: str) -> "Traced":
        if text.isascii():
            return cls(text, range(len(text) + 1))
        parts = list(map(_fold_character, text))
        origins = [index for index, part in enumerate(parts) for _ in part]
        return cls("".join(parts), [*origins, len(text)])

    def sub(self, pattern: re.Pattern[str], replace: Callable[[str], str]) -> "Traced":
        parts, done = [], 0
        origins: list[int] = []
        for match in pattern.finditer(self.text):
            new = replace(match[0])
            parts += [self.text[done : match.start()], new]
            origins += self.origins[done : match.start()]
            origins += [self.origins[match.start()]] * len(new)
            done = match.end()
        if not parts:
            return self
        return Traced("".join([*parts, self.text[done:]]), [*origins, *self.origins[done:]])

    def original(self, start: int, end: int) -> tuple[int, int]:
        return self.origins[start], max(self.origins[end], self.origins[end - 1] + 1)


def windows(text: str) -> Iterator[tuple[int, str, range]]:
    """Overlapping pieces, each with its offset and the part of it that no other piece answers for.

    A guard lets the event loop run between pieces, so that one long text delays nobody much.
    """
    for start in range(0, len(text), _WINDOW):
        offset = max(start - _MARGIN, 0)
        piece = text[offset : start + _WINDOW + _MARGIN]
        yield offset, piece, range(start - offset, start - offset + _WINDOW)
