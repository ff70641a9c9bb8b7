"""A small language for phrases, which are matched against lower-case words.

The words have one space between them, and `.` between sentences. A phrase is a regular expression
in which `~N` stands for up to N other words of the same sentence.
"""

import re
from typing import NamedTuple


class Signal(NamedTuple):
    name: str
    weight: float
    pattern: re.Pattern[str]


VOCABULARY: set[str] = set()
"""Every word that a phrase uses, so that a disguised spelling of one can be recognised."""


def any_of(words: str) -> str:
    """One of these. `_` joins the words of a phrase."""
    choices = [choice.replace("_", " ") for choice in words.split()]
    return f"(?:{'|'.join(choices)})"


def phrase(name: str, weight: float, *phrases: str) -> Signal:
    source = "|".join(phrases)
    for word, plural in re.findall(r"(?<![\\a-z])([a-z]+)(\??)", source):
        VOCABULARY.update([word, word[:-1]] if plural else [word])
    source = re.sub(r" ~(\d+)", r"(?: [^ .]++){0,\1}?", source)
    return Signal(name, weight, re.compile(f" (?:{source})(?= )"))
