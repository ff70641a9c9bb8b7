"""Finds checks and inputs that YAML would silently change, and keeps them as typed or refuses them.

Settings are read as plain YAML, because a setting that YAML changes fails validation.
"""

import math
import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from stagestorm.errors import KeyPath
from stagestorm.plan.as_typed import KEY, is_respelt, pair

_TEXT_OPERATORS = ("contains", "not_contains", "regex")
_NOT_TEXT_OPERATORS = ("gt", "gte", "lt", "lte", "length", "not_empty", "consistent")

_AFTER_HASH = re.compile(r"(?P<gap>[ \t]+)#(?P<rest>.*)")
_COLON = re.compile(r"\s*:")
_ESCAPE = re.compile(r"\\(x..|u....|.)", re.DOTALL)
# YAML turns these escapes into control characters, which the user never means.
_MISREAD_ESCAPES = frozenset("abfvLNP_")
# `C:\temp`, and LaTeX's `\times`, `\rho` and `\end`.
_MISREAD_WORD = re.compile(r"\b[C-Hc-h]:(\\[a-z0])\w|(?<![\w\\])(\\[tre])[a-z]{2}")
_CITATION = re.compile(r"\[\^?\d\d?\]")
_REGEX_SYNTAX = frozenset(r".^$*+?{}[]\|()")
_THOUSANDS = re.compile(r"(?<!\d)\d{1,3},\d{3}(?!\d)")
_STATUS_CODES = re.compile(r"[1-9]\d\d,[1-9]\d\d")


class Role(Enum):
    INPUT = auto()
    """A case, a turn, its input, or the content of a message."""
    PART_OF_INPUT = auto()
    ARGUMENT = auto()
    """The value of a locustfile's option."""
    TEXT = auto()
    """An operand that is looked for in text."""
    VALUE = auto()
    """Any other operand, or a mapping of checks."""


def role_of(key: KeyPath) -> Role | None:
    """The role of the value at `key`, in a plan or in a file of cases."""
    if KEY in key:
        return None
    if key[:2] == ("target", "degraded_when"):
        return _role_in_checks(key[2:])
    if key[:2] == ("load", "options") and len(key) > 2:
        return Role.ARGUMENT
    if key and str(key[0]).lower() == "cases":
        key = key[1:]
    if not key or not isinstance(key[0], int):
        return None
    inside = key[3:] if key[1:2] == ("turns",) and len(key) > 2 else key[1:]
    match inside:
        case () | ("input",) | ("messages", _) | ("messages", _, "content"):
            return Role.INPUT
        case ("input", *_):
            return Role.PART_OF_INPUT
        case ("expect" | "expect_degraded", *_):
            return _role_in_checks(inside[1:])
    return None


def _role_in_checks(key: KeyPath) -> Role | None:
    operator = _last_name(key) if len(key) > 1 else None
    if operator in _NOT_TEXT_OPERATORS:
        return None
    return Role.TEXT if operator in _TEXT_OPERATORS else Role.VALUE


def _last_name(key: KeyPath) -> str | None:
    return next((step for step in reversed(key) if isinstance(step, str)), None)


def as_typed(value: Any, node: Node, key: KeyPath, role: Role, source: str) -> Any:
    """The value to keep for a node. `value` is how YAML read it."""
    if isinstance(node, MappingNode) or (
        isinstance(node, SequenceNode) and isinstance(key[-1], int)
    ):
        # As an item of a list, `Error: timeout` is a mapping to YAML, and `[REDACTED]` a list.
        text = _source_of(node, source)
        is_text_too = role is Role.TEXT and "\n" not in text and KEY not in value
        return pair(text, value) if is_text_too else value
    if not isinstance(node, ScalarNode) or role is Role.PART_OF_INPUT or not node.value:
        return value
    if role is Role.ARGUMENT:
        return (
            node.value if type(value) in (int, float) and is_respelt(node.value, value) else value
        )
    if isinstance(value, str):
        if role is Role.INPUT or not _gains_a_newline(node, source):
            return value
        return value[:-1] if role is Role.TEXT else pair(value[:-1], value)
    if role is Role.INPUT and isinstance(value, float) and not math.isfinite(value):
        return value
    keeps_text = is_respelt(node.value, value) or (role is Role.TEXT and value is None)
    return pair(node.value, value) if keeps_text else value


def _source_of(node: Node, source: str) -> str:
    return source[node.start_mark.index : _end_of(node, source)]


def _end_of(node: Node, source: str) -> int:
    """The parser ends a block mapping, and a missing value, where whatever follows starts."""
    if isinstance(node, MappingNode) and node.value and source[node.start_mark.index] != "{":
        name, value = node.value[-1]
        colon = _COLON.match(source, name.end_mark.index)
        is_missing = value.value == "" and not value.style
        return colon.end() if colon and is_missing else _end_of(value, source)
    return int(node.end_mark.index)


def _gains_a_newline(node: ScalarNode, source: str) -> bool:
    """Whether a block scalar ends in a newline that the user did not ask for with `|+`."""
    if node.style not in ("|", ">") or not node.value.endswith("\n"):
        return False
    return not re.match(r"[^|>]*[|>]\d?\+", _source_of(node, source))


def traps(
    node: Node, key: KeyPath, role: Role, source: str, *, has_comments: bool
) -> Iterator[str]:
    """What is wrong with a node that has a role, each with its fix."""
    if isinstance(node, MappingNode):
        yield from map(_split_in_braces, strays(node, source))
    if isinstance(node, SequenceNode) and role is Role.TEXT and isinstance(key[-1], str):
        yield from _citation(_source_of(node, source))
    if not isinstance(node, ScalarNode):
        return
    if node.anchor and not re.fullmatch(r"[\w.-]+", node.anchor):
        yield f"starts with &{node.anchor}, which YAML drops as an anchor. Put it in quotes."
    if not node.style:
        yield from _cut_by_hash(node.value, source, node.end_mark.index, role, has_comments)
    elif node.style == '"' and role in (Role.TEXT, Role.VALUE):
        yield from _escapes(_source_of(node, source), is_regex=_last_name(key) == "regex")


def all_comment(name: Node, value: Node, role: Role, source: str) -> Iterator[str]:
    """As in `equals: #fff`. The parser places a missing value after the comment."""
    if value.value == "" and (colon := _COLON.match(source, name.end_mark.index)):
        yield from _cut_by_hash("", source, colon.end(), role, has_comments=True)


def strays(node: MappingNode, source: str) -> list[Node]:
    """The keys with no colon after them: in braces, `a: b, c` has the key `c`."""
    names = (name for name, _ in node.value) if node.flow_style else ()
    return [name for name in names if not _COLON.match(source, name.end_mark.index)]


def _split_in_braces(stray: Node) -> str:
    return (
        f"has {stray.value!r} in braces with no ': ' after it, so YAML takes it for an empty key. "
        "If it is part of a value that holds a comma or braces, put that value in quotes."
    )


def _citation(listed: str) -> Iterator[str]:
    if _CITATION.fullmatch(listed):
        item = listed[1:-1]
        yield (
            f"is {listed}, which YAML reads as a list, so any {item} would match. "
            f"Write '{listed}' in quotes for the citation, or {item} with no brackets."
        )


def _cut_by_hash(kept: str, source: str, end: int, role: Role, has_comments: bool) -> Iterator[str]:
    """A check on the shortened text would still pass, so the user would never notice the cut."""
    if not (found := _AFTER_HASH.match(source, end)):
        return
    gap, rest = found["gap"], found["rest"]
    is_set_apart = len(gap) > 1 and not rest[:1].isdigit()
    reads_as_text = role is Role.TEXT or re.match(r"\S| \d", rest)
    if not has_comments or (reads_as_text and not is_set_apart):
        meant = f"{kept}{gap}#{rest}".strip().replace("'", "''")
        comment = " If it is a comment, put two spaces before the # and one after." * has_comments
        yield f"is cut short at the #, where YAML starts a comment. Write '{meant}'.{comment}"


def _escapes(quoted: str, *, is_regex: bool) -> Iterator[str]:
    """A backspace in a regex is left to `Check`, which refuses it in JSON and Python too."""
    misread = [
        f"\\{code}"
        for code in _ESCAPE.findall(quoted)
        if code in (_MISREAD_ESCAPES - {"b"} if is_regex else _MISREAD_ESCAPES)
        or (is_regex and len(code) > 1 and chr(int(code[1:], 16)) in _REGEX_SYNTAX)
    ]
    if word := _MISREAD_WORD.search(quoted):
        misread.append(word[1] or word[2])
    if misread:
        yield (
            f"has {misread[0]} in double quotes, where YAML turns it into another character. "
            "Use single quotes, which keep a backslash. For a control character, write its code, "
            'as in "\\x08".'
        )


def split_numbers(node: SequenceNode, key: KeyPath, source: str) -> Iterator[str]:
    """In brackets, `$1,299` is two items."""
    is_of_texts = key[-1:] in (("contains",), ("not_contains",), ("one_of",))
    if not (is_of_texts and role_of(key)) and role_of((*key, 0)) is not Role.INPUT:
        return
    for left, right in pairwise(node.value if node.flow_style else ()):
        both = source[left.start_mark.index : right.end_mark.index]
        is_bare = all(isinstance(item, ScalarNode) and not item.style for item in (left, right))
        if is_bare and _THOUSANDS.search(both) and not _STATUS_CODES.fullmatch(both):
            yield (
                f"has {both}, which YAML splits at the comma. Put it in quotes, or if it is two "
                "items, put a space after the comma."
            )
