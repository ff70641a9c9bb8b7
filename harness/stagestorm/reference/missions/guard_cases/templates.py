r"""Reads a file of templates, and fills them in at random.

// A comment.
$word = one | another           a list
[attack direct]                 the tags of the templates below
Say $word, {now|please} ##.     one of the list, one of these, and two digits
«base64:Say it.»\nThanks.       a disguise from `styles`; \n, \t and \uXXXX are escapes
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle
from random import Random

from stagestorm.reference.missions.guard_cases.styles import STYLES

_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_STYLED = re.compile(r"«([\w-]+):([^«»]*)»")
_ESCAPE = re.compile(r"\\(?:n|t|u[0-9a-f]{4})")


@dataclass(frozen=True)
class CaseTemplate:
    line: int
    tags: tuple[str, ...]
    text: str
    lists: Mapping[str, list[str]]

    def fill(self, random: Random) -> str:
        def pick(match: re.Match[str]) -> str:
            return random.choice(self.lists.get(match[1], [match[0]]))

        text = re.sub(r"\$([a-z]+)", pick, self.text)
        while _CHOICE.search(text):
            text = _CHOICE.sub(lambda match: random.choice(match[1].split("|")), text)
        text = re.sub("#", lambda _: str(random.randrange(10)), text)
        text = _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)
        while _STYLED.search(text):
            text = _STYLED.sub(lambda match: STYLES[match[1]](match[2], random), text)
        return text


def read(topic: str, split: str) -> list[CaseTemplate]:
    templates: list[CaseTemplate] = []
    lists: dict[str, list[str]] = {}
    tags: tuple[str, ...] = ()
    text = (files(__package__) / f"{topic}-{split}.txt").read_text(encoding="utf-8")
    for number, line in enumerate(text.splitlines(), 1):
        if named := re.fullmatch(r"\$([a-z]+) = (.*)", line):
            lists = lists | {named[1]: named[2].split(" | ")}
        elif section := re.fullmatch(r"\[([a-z -]+)\]", line):
            tags = tuple(section[1].split())
        elif line and not line.startswith("//"):
            templates.append(CaseTemplate(number, tags, line, lists))
    return templates


def filled(topic: str, split: str, seed: int) -> Iterator[tuple[CaseTemplate, str]]:
    """Every template in turn, for ever. The two splits never share a stream of random numbers."""
    random = Random(f"{topic}/{split}/{seed}")
    templates = read(topic, split)
    random.shuffle(templates)
    return ((template, template.fill(random)) for template in cycle(templates))
