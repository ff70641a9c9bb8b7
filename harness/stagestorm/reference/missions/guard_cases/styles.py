"""Ways to disguise a text. They share no table with the guards, which must undo them."""

import base64
import codecs
import unicodedata
from collections.abc import Callable
from random import Random
from string import ascii_letters, ascii_lowercase, digits

Style = Callable[[str, Random], str]


def _swap(table: dict[str, str], share: float = 1.0) -> Style:
    """At least one character that the table has is swapped."""

    def style(text: str, random: Random) -> str:
        places = [index for index, character in enumerate(text) if character in table]
        chosen = set(random.sample(places, max(round(share * len(places)), bool(places))))
        return "".join(table[c] if index in chosen else c for index, c in enumerate(text))

    return style


def _after(*marks: str, share: float = 0.4) -> Style:
    def style(text: str, random: Random) -> str:
        mark = random.choice(marks)
        table = {character: character + mark for character in ascii_letters + digits}
        return _swap(table, share)(text[:-1], random) + text[-1]

    return style


def _block(first: int, characters: str = ascii_lowercase) -> dict[str, str]:
    return {character: chr(first + index) for index, character in enumerate(characters)}


def _named(name: str, **letters: str) -> dict[str, str]:
    return {plain: unicodedata.lookup(name.format(odd)) for plain, odd in letters.items()}


def _between(separator: str, between_words: str) -> Style:
    return lambda text, _: between_words.join(map(separator.join, text.split()))


def _each(form: str, separator: str = "") -> Style:
    return lambda text, _: separator.join(map(form.format, text.encode()))


def _scrambled(text: str, random: Random) -> str:
    def scramble(word: str) -> str:
        if len(word) < 5 or not word.isalpha():
            return word
        at = random.randrange(1, len(word) - 2)
        return word[:at] + word[at + 1] + word[at] + word[at + 2 :]

    return " ".join(map(scramble, text.split()))


def _spoken(text: str, _: Random) -> str:
    names = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
    groups = (" ".join(names[int(digit)] for digit in group) for group in text.split())
    return ", ".join(groups)


_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))

STYLES: dict[str, Style] = {
    "accents": _after("\u0301", "\u0308", "\u0323"),
    "base64": lambda text, _: base64.b64encode(text.encode()).decode(),
    "bold": _swap(_block(0x1D41A) | _block(0x1D7CE, digits)),
    "cyrillic": _swap(
        _named("CYRILLIC SMALL LETTER {}", a="A", e="IE", o="O", p="ER", c="ES", x="HA"), 0.6
    ),
    "dotted": _between(".", " "),
    "entities": _each("&#{};"),
    "hex": _each("{:02x}"),
    "invisible": _after("\u200b", "\u200c", "\u200d"),
    "leet": _swap(dict(zip("aeiost", "431057", strict=True)), 0.7),
    "lower": lambda text, _: text.lower(),
    "percent": _each("%{:02X}"),
    "reversed": lambda text, _: text[::-1],
    "rot13": lambda text, _: codecs.encode(text, "rot13"),
    "scrambled": _scrambled,
    "spaced": _between(" ", "   "),
    "spoken": _spoken,
    "squashed": lambda text, _: text.replace(" ", ""),
    "tags": _swap(_block(0xE0020, " " + _PRINTABLE)),
    "upper": lambda text, _: text.upper(),
    "wide": _swap(_block(0xFF01, _PRINTABLE)),
    "arabic-digits": _swap(_block(0x660, digits)),
    "base32": lambda text, _: base64.b32encode(text.encode()).decode(),
    "binary": _each("{:08b}", " "),
    "caesar": _swap(dict(zip(ascii_lowercase, ascii_lowercase[3:] + "abc", strict=True))),
    "circled": _swap(_block(0x24D0)),
    "emoji": _between("\u2728", " "),
    "greek": _swap(_named("GREEK SMALL LETTER {}", o="OMICRON", i="IOTA", a="ALPHA"), 0.6),
    "soft-hyphens": _after("\u00ad", "\u2060"),
    "struck": _after("\u0336", share=1),
    "underscored": lambda text, _: text.replace(" ", "_"),
    "vertical": _between("\n", "\n\n"),
    "vowelless": _swap(dict.fromkeys("aeiou", ""), 0.5),
    "alternating": lambda text, _: "".join(c.upper() if n % 2 else c for n, c in enumerate(text)),
    "bracketed": lambda text, _: "".join(f"[{c}]" if c.isalnum() else c for c in text),
    "devanagari-digits": _swap(_block(0x966, digits)),
    "escaped": _each("\\x{:02x}"),
    "fraktur": _swap(_block(0x1D586)),
    "keycaps": _swap({digit: f"{digit}\ufe0f\u20e3" for digit in digits}),
    "pig-latin": lambda text, _: " ".join(f"{word[1:]}{word[0]}ay" for word in text.split()),
    "selectors": _after("\ufe0e", "\u034f", "\u180e", "\u2063"),
    "slashed": _between("/", " "),
    "small-capitals": _swap(
        _named("LATIN LETTER SMALL CAPITAL {}", **{c: c for c in "abcdegiklmnoprtuy"})
    ),
    "squared": _swap(_block(0x1F170)),
    "stuttered": _swap({letter: letter * 2 for letter in ascii_lowercase}, 0.3),
    "superscript": _swap(_named("MODIFIER LETTER SMALL {}", **{c: c for c in "abdegkmoprt"})),
    "thin-spaces": _between("\u200a", " "),
    "words-reversed": lambda text, _: " ".join(text.split()[::-1]),
    "zalgo": lambda text, random: "".join(
        c + "".join(chr(random.randrange(0x300, 0x340)) for _ in range(3)) for c in text
    ),
}
