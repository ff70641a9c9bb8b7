"""Text with placeholders, such as `{input}`, each escaped to suit where it stands.

A template is parsed once, so braces in the values that fill it are never read as placeholders.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from stagestorm.errors import suggest
from stagestorm.plan.plain_data import ABSENT, lookup, path_parts, plain

Escape = Callable[[Any], str]

_NAME = r"(?:metadata|input|reply)\.[^{}\"\n]+|[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"\{{\{{(?P<literal>{_NAME})\}}\}}|\{{(?P<name>{_NAME})\}}")
_OF_REPLY = re.compile(r"\{(reply\.[^{}\"\n]+)\}")
_KNOWN = re.compile(r"input|request_id|messages|(input|metadata|reply)\..+")
# How other tools write a placeholder. We would send that literally, without the input.
# `$input` and `{ input }` are also GraphQL, so those count only as a whole value.
_LOOKALIKE = re.compile(
    r"(?:\{\{\s*\.?|%\(|<<|(?:^|(?<==))(?:\$|\{\s+))"
    r"(?P<name>input|messages|(?:input|metadata|reply)\.[\w.]+)"
    r"(?:\s*(?:\|[^{}]*)?\}+|\)s|>>|$|(?=&))",
    re.IGNORECASE,
)
_NOT_FOR_HEADERS = re.compile(r"[^ -~]+")

as_json: Escape = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def in_json_string(value: Any) -> str:
    return as_json(as_text(value))[1:-1]


def in_url(value: Any) -> str:
    text = quote(as_text(value), safe="")
    # Unescaped, these would mean the current or the parent folder.
    return text.replace(".", "%2E") if text in (".", "..") else text


def in_header(value: Any) -> str:
    return _NOT_FOR_HEADERS.sub(lambda match: quote(match[0]), as_text(value))


class NotInReply(Exception):
    """A later turn needs a value that the target did not give."""


@dataclass(frozen=True, slots=True)
class Placeholder:
    name: str
    path: tuple[str, ...]
    escape: Escape

    def value(self, values: Mapping[str, Any]) -> Any:
        found = values[self.path[0]]
        if self.path[0] == "reply":
            return self._in_latest(found)
        if len(self.path) > 1 and (found := lookup(found, self.path[1:])) is ABSENT:
            raise ValueError(f"the case has nothing to put in {{{self.name}}}")
        return found

    def _in_latest(self, replies: Sequence[Any]) -> Any:
        if not replies:
            return ""
        for reply in replies:
            if (found := lookup(reply, self.path[1:])) is not ABSENT and found is not None:
                return plain(found)
        raise NotInReply(f"no earlier reply has anything to put in {{{self.name}}}")


TemplatePart = str | Placeholder


class Template:
    def __init__(self, parts: Iterable[TemplatePart]) -> None:
        self.parts: list[TemplatePart] = []
        for part in parts:
            if isinstance(part, str) and self.parts and isinstance(self.parts[-1], str):
                self.parts[-1] += part
            elif part:
                self.parts.append(part)
        self.placeholders = [part for part in self.parts if isinstance(part, Placeholder)]

    def fill(self, values: Mapping[str, Any]) -> str:
        """Raises ValueError if a value is absent, or cannot be written in its place."""
        return "".join([p if isinstance(p, str) else p.escape(p.value(values)) for p in self.parts])


def split(text: str, escape: Escape, literal: Callable[[str], str] = str) -> Iterator[TemplatePart]:
    """`literal` prepares the text around the placeholders. Raises ValueError at an unknown one."""
    position = 0
    for match in _PLACEHOLDER.finditer(text):
        yield literal(_without_lookalikes(text[position : match.start()]))
        position = match.end()
        if name := match["name"]:
            if not _KNOWN.fullmatch(name):
                raise ValueError(_unknown(name))
            yield Placeholder(name, tuple(path_parts(name)), escape)
        elif _KNOWN.fullmatch(match["literal"]):
            # Other tools double their braces, and a run that never sent its input could pass.
            raise ValueError(f"has {match[0]}. Write {match[0][1:-1]}, with single braces.")
        else:
            yield literal(match[0][1:-1])
    yield literal(_without_lookalikes(text[position:]))


def _without_lookalikes(text: str) -> str:
    if match := _LOOKALIKE.search(text):
        root, dot, rest = match["name"].partition(".")
        meant = f"{{{root.lower()}{dot}{rest}}}"
        raise ValueError(f"has {match[0]}, which would be sent as it stands. Write {meant}.")
    return text


def needs_reply(data: Any) -> bool:
    return isinstance(data, str) and bool(_OF_REPLY.search(data))


def without_replies(data: Any) -> Any:
    """`data` for a first turn: without the keys whose whole value would come from a reply."""
    if isinstance(data, dict):
        return {
            key: without_replies(value)
            for key, value in data.items()
            if not (isinstance(value, str) and _OF_REPLY.fullmatch(value))
        }
    return list(map(without_replies, data)) if isinstance(data, list) else data


def with_replies(data: Any, replies: Sequence[Any]) -> Any:
    """Fills `{reply.PATH}` in a turn's input, and leaves other braces alone. Raises NotInReply."""
    if isinstance(data, dict):
        return {key: with_replies(value, replies) for key, value in data.items()}
    if not isinstance(data, str):
        return [with_replies(item, replies) for item in data] if isinstance(data, list) else data

    def found(match: re.Match[str]) -> Any:
        return Placeholder(match[1], path_parts(match[1]), as_text).value({"reply": replies})

    if whole := _OF_REPLY.fullmatch(data):
        return found(whole)
    return _OF_REPLY.sub(lambda match: as_text(found(match)), data)


def json_parts(data: Any) -> Iterator[TemplatePart]:
    """`data` as JSON. A placeholder that is a whole value keeps the type of what fills it."""
    if isinstance(data, dict):
        _refuse_unquoted(data)
        yield "{"
        for index, (key, value) in enumerate(data.items()):
            yield from ("," if index else "", *_string_parts(str(key)), ":", *json_parts(value))
        yield "}"
    elif isinstance(data, list):
        yield "["
        for index, item in enumerate(data):
            yield from ("," if index else "", *json_parts(item))
        yield "]"
    elif not isinstance(data, str):
        yield as_json(data)
    elif (match := _PLACEHOLDER.fullmatch(data)) and match["name"]:
        yield from split(data, as_json)
    else:
        yield from _string_parts(data)


def _string_parts(text: str) -> list[TemplatePart]:
    return ['"', *split(text, in_json_string, in_json_string), '"']


def _refuse_unquoted(data: dict[Any, Any]) -> None:
    """Without quotes, YAML reads `{input}` as a mapping with one key and no value."""
    if list(data.values()) == [None] and _KNOWN.fullmatch(name := str(*data)):
        raise ValueError(f'has {{{name}}}, which YAML reads as a mapping. Write "{{{name}}}".')


def _unknown(name: str) -> str:
    key = name.partition(".")[2] or "KEY"
    hint = suggest(name, ["input", f"metadata.{key}", f"reply.{key}", "request_id", "messages"])
    return f"unknown placeholder '{name}'. {hint} To send the braces, write {{{{{name}}}}}."
