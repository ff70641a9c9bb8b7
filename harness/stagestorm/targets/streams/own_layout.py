"""Parses an event in an app's own layout, by the names that apps commonly use."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from stagestorm.plan.plain_data import ABSENT, lookup, path_parts, plain
from stagestorm.targets.streams.layouts import (
    FINISH_REASON_KEYS,
    Fields,
    ParsedEvent,
    content_of,
    fields_of,
    items_of,
    text_of,
)


class EventRole(Enum):
    TEXT = auto()
    REASONING = auto()
    TOOL = auto()
    ASIDE = auto()
    ERROR = auto()
    END = auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A word in the event's name gives its role. The first match wins, so `tool_error` is a tool event.
_ROLES = (
    (EventRole.TOOL, _words("tool tools function")),
    (
        EventRole.ERROR,
        _words(
            "error err errored fail failed failure fatal exception abort aborted timeout cancelled "
            "canceled overloaded unavailable exceeded"
        ),
    ),
    (EventRole.REASONING, _words("reasoning thinking thought")),
    (EventRole.TEXT, _words("delta")),
    (
        EventRole.ASIDE,
        _words(
            "ping heartbeat keepalive alive status progress step start started begin init open "
            "connected metadata meta usage source sources citation citations references context "
            "documents docs retrieval log debug info warning suggestions title session snapshot "
            "human user system node"
        ),
    ),
)
_ENDS = _words(
    "done end finish finished complete completed stop close eof eos final message_end stream_end "
    "end_of_stream run_finished workflow_finished message_complete stream_complete"
)
_END_FLAGS = _words("done finished is_finished is_final is_last final end stop complete completed")
# In the order tried. A chunk may have both its own text and all the text so far.
_TEXT_KEYS = (
    *("delta", "textDelta", "content_delta", "token", "chunk", "content", "text"),
    *("answer", "response", "reply", "completion", "output"),
)
_LOOSE_TEXT_KEYS = ("message", "data", "result")
_ASIDE_KEYS = (
    _END_FLAGS | {*FINISH_REASON_KEYS} | _ROLES[-1][1] | _words("type event id role model error")
)
_ASIDE_KEYS |= _words("index stage session_id conversation_id thread_id request_id run_id")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_ERROR_KEY = re.compile(
    r"err|errors|((is|has)_?)?error_?(message|msg|text|code|type|details?|description)?|.*exception",
    re.IGNORECASE,
)
_NAME_KEYS = ("type", "event", "kind", "event_type", "eventType", "msg_type", "message_type")
_CODE_KEYS = frozenset(("status", "status_code", "statusCode", "code"))
_ENVELOPES = frozenset(("data", "message", "delta", "payload"))
# The text events of Vercel, Cohere and AG-UI, whose streams have an end marker.
_TEXT_EVENTS = ("text-delta", "content-delta", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_CHUNK")
_MAX_DEPTH = 5


def name_of(event: Fields) -> str:
    return next(filter(None, map(text_of, filter(None, map(event.get, _NAME_KEYS)))), "")


@lru_cache(256)
def role_of(name: str) -> EventRole:
    words = [word.lower() for word in _WORD.findall(name)]
    if "_".join(words) in _ENDS:
        return EventRole.END
    # Each link of a LangChain chain repeats the model's text, and Vercel's `data-` is the app's.
    if name.startswith(("on_", "data-")):
        return EventRole.ASIDE
    return next((role for role, known in _ROLES if not known.isdisjoint(words)), EventRole.TEXT)


@lru_cache(1024)
def _is_error_key(key: Any) -> bool:
    return bool(_ERROR_KEY.fullmatch(str(key)))


def reports_error(name: str, event: Fields) -> bool:
    role = role_of(name)
    if role is EventRole.TOOL:
        return False
    if role is EventRole.ERROR or _has_error(event):
        return True
    # A source or a step may hold a failure that the app recovered from.
    return role is not EventRole.ASIDE and (
        any(_is_error_code(event[key]) for key in _CODE_KEYS.intersection(event))
        or any(
            role_of(inner_name := name_of(inner)) is not EventRole.ASIDE
            and reports_error(inner_name, {key: inner[key] for key in inner.keys() - _ENVELOPES})
            for key in _ENVELOPES.intersection(event)
            if (inner := fields_of(event[key]))
        )
    )


def _has_error(event: Fields) -> bool:
    errors = [event[key] for key in filter(_is_error_key, event)]
    return (
        any(errors)
        # The text of many exceptions is empty, as a TimeoutError's is.
        or (len(event) == 1 and errors in ([""], [{}]))
        or event.keys() == {"detail"}
        or event.get("object") == "error"
        or event.get("success", event.get("ok")) is False
        or ("status" in event and role_of(text_of(event["status"])) is EventRole.ERROR)
    )


def _is_error_code(code: Any) -> bool:
    return isinstance(code, int) and 400 <= code < 600


def read_own(name: str, event: Fields) -> ParsedEvent:
    role, parsed = role_of(name), ParsedEvent()
    flags = [event[key] for key in _END_FLAGS.intersection(event) if type(event[key]) is bool]
    about = fields_of(event.get("delta") or event.get("metadata")) if role is EventRole.END else {}
    parsed.finish_reason = next(
        filter(None, (text_of(event.get(key) or about.get(key)) for key in FINISH_REASON_KEYS)), ""
    )
    parsed.ends = (
        role is EventRole.END
        or any(flags)
        or bool(parsed.finish_reason or event.get("generated_text"))
        or ("status" in event and role_of(text_of(event["status"])) is EventRole.END)
    )
    # `done: false` says that a `done: true` is to come.
    parsed.promises_end = role is EventRole.TEXT and (bool(flags) or "generated_text" in event)
    if name in _TEXT_EVENTS:
        parsed.layout, parsed.promises_end = name, True
    parsed.acts = role is EventRole.TOOL
    # Anthropic's SDK repeats each piece in an event with a snapshot.
    repeats = "snapshot" in event or event.get("role") in ("user", "system", "tool")
    if role in (EventRole.TOOL, EventRole.ASIDE) or repeats:
        return parsed
    found = _find_text(event, parsed, _MAX_DEPTH)
    if role is EventRole.REASONING:
        parsed.text, parsed.reasoning = "", parsed.reasoning + parsed.text
    parsed.reasoning += text_of(event.get("reasoning") or event.get("thinking"))
    if parsed.source in ("message", "data") and (role is EventRole.END or "status" in event):
        parsed.text = ""
    parsed.may_be_status |= role is EventRole.END
    parsed.source = f"{name} {parsed.source}"
    known = found or parsed.reasoning or role is EventRole.REASONING or event.keys() <= _ASIDE_KEYS
    parsed.is_unknown = not (known or (parsed.ends and role is EventRole.END))
    return parsed


def _find_text(event: Fields, parsed: ParsedEvent, depth: int) -> bool:
    """Adds the text to `parsed`. False if the event has no place for any."""
    if event.get("special") is True:
        return True
    # LlamaIndex keeps all the text so far beside a delta that may be None.
    keys = ("delta",) if "delta" in event and "raw" in event else _TEXT_KEYS + _LOOSE_TEXT_KEYS
    for key in filter(event.__contains__, keys):
        value = event[key]
        if isinstance(value, str) or (items_of(value) and key in ("content", "text")):
            content_of(value, parsed)
            parsed.source, parsed.may_be_status = key, key in _LOOSE_TEXT_KEYS
            return isinstance(value, str) or bool(parsed.text or parsed.reasoning)
        if depth and _find_text(fields_of(value), parsed, depth - 1):
            return True
    return any(key in event and event[key] is None for key in keys[: len(_TEXT_KEYS)])


def matches(marker: str | dict[str, Any], name: str, event: Any) -> bool:
    """Whether the event matches the plan's `stream.error` or `stream.end`."""
    if isinstance(marker, dict):
        return all(plain(lookup(event, path_parts(path))) == v for path, v in marker.items())
    if marker == name or isinstance(event, str):
        return marker == name or event.strip() == marker
    found = lookup(event, path_parts(marker))
    return (found is not ABSENT and bool(found)) or marker in fields_of(event).values()
