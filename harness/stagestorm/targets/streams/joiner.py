"""Joins the events of a stream into its text, and decides whether it is a whole answer."""

import time
from enum import IntEnum
from typing import Any

from stagestorm.plan.plain_data import ABSENT, StreamText, lookup, path_parts, show
from stagestorm.plan.target import StreamKeys
from stagestorm.record.rows import Exchange
from stagestorm.targets.base import Answer, BadReply, CallResult, TargetCall
from stagestorm.targets.streams.completion import CompletionBuilder, result_of
from stagestorm.targets.streams.framing import (
    BareLines,
    BareObjects,
    Framing,
    apparent_framing,
    is_bare_line,
    json_or_none,
)
from stagestorm.targets.streams.layouts import (
    OPENAI,
    UNPARSED_TOKEN,
    Fields,
    ParsedEvent,
    content_of,
    fields_of,
    only_text,
    read_known,
    text_of,
)
from stagestorm.targets.streams.own_layout import (
    EventRole,
    matches,
    name_of,
    read_own,
    reports_error,
    role_of,
)

_DONE = "[DONE]"
_END_MARKERS = (_DONE, "[END]", "<END>", "[EOS]", "<EOS>")
_SSE_FIELDS = {"event", "data", "id", "retry", "comment", "_sep"}


class End(IntEnum):
    """How a stream ended. A relay may write `[DONE]` even if the model did not finish."""

    NONE = 0
    MARKER = 1
    MODELS_OWN = 2


class Joined(StreamText):
    """A stream's text. A case's paths lead to its attributes."""

    events: list[Any]


class StreamHistory:
    """How a target's earlier streams ended, at one path in its answers."""

    def __init__(self, keys: StreamKeys, *, are_nested: bool = False) -> None:
        self.keys = keys
        self.are_nested = are_nested
        """An iterator inside an answer may be a list with no items."""
        self.ends: dict[str, End] = {}
        """For each layout, the most certain end seen so far."""


class StreamJoiner:
    """Joins one stream. Its methods raise BadReply as soon as the stream has failed."""

    def __init__(
        self, history: StreamHistory, due_at: float, framing: Framing | None = None
    ) -> None:
        self.completion = CompletionBuilder(streamed=True)
        self.end = End.NONE
        self.is_over = False
        """No more events will follow, even if the connection stays open."""
        self.layout = ""
        self.events: list[Any] = []
        self.unknown: list[Any] = []
        self._history, self._keys = history, history.keys
        self._has_keys = bool(self._keys.model_fields_set)
        self._due_at = due_at
        self._framing = framing
        self._promises_end = False
        self._token_key: str | None = None
        """If the last event was a token: the key of its text, OPENAI, or "" for bare text."""
        self._token_shape: dict[str, Any] = {}
        """That event, with None for its text."""
        self._has_fields = False
        self._first_chunk: str | bytes | None = None
        """Kept only if it decided the framing."""
        self._has_begun = False
        self._sent_as_text: set[str] = set()
        """The names of the events whose data has been bare text."""

    def add(self, chunk: Any, at: float | None = None) -> None:
        """`chunk` is text, bytes or an object. `at` is when it came, if that is not now."""
        at_ms = ((at or time.monotonic()) - self._due_at) * 1000
        if self._token_key is not None and not self._framing and self._add_token(chunk, at_ms):
            return
        if isinstance(chunk, BaseException):
            raise chunk
        if not self._keys.join:
            self.events.append(chunk)
            self.completion.add(UNPARSED_TOKEN, at_ms)
            return
        if not isinstance(chunk, str | bytes):
            self._add_object("", chunk, at_ms)
            return
        if chunk and not (self._has_begun or self.events):
            self._begin(chunk)
        if self._framing:
            for name, data in self._framing.feed(_as_bytes(chunk)):
                is_like_last = self._token_key and not name and data.startswith(b"{")
                if not (is_like_last and self._add_token(json_or_none(data), at_ms)):
                    texts = name.decode(errors="replace"), data.decode(errors="replace")
                    self._add_data(*texts, at_ms)
        elif chunk:
            self._add_text("", chunk, at_ms)

    def close(self) -> None:
        at_ms = (time.monotonic() - self._due_at) * 1000
        for name, data in self._framing.end() if self._framing else ():
            text = data.decode(errors="replace")
            if text.startswith('{"') and json_or_none(text) is None:
                raise BadReply("bad_reply", f"its last event is not whole: {text}")
            self._add_data(name.decode(errors="replace"), text, at_ms)
        self._check_end()
        if self._has_fields and not self.layout:
            self.completion.keep_only_what_was_added()
        self.completion.ended_ms = at_ms

    def exchange(self, status: int | None) -> Exchange:
        return self.completion.exchange(status) if self._can_be_joined else Exchange(status)

    def result(self, call: TargetCall) -> CallResult:
        """Call it once the stream is closed."""
        # One JSON object and no more is not an event, but the text itself.
        if self._first_chunk and type(self._framing) is BareObjects and len(self.events) == 1:
            return Answer(self._first_chunk)
        if not self._can_be_joined:
            return Answer(self.events, unjoined={(): self.unknown[0]})
        if self.completion.is_filtered or self.layout:
            return result_of(self.completion, self._value(), call)
        return Answer(self._value(), is_empty=self._is_empty)

    @property
    def _is_empty(self) -> bool:
        is_for_text = bool(self.events or self._keys.text) or not self._history.are_nested
        return is_for_text and self._keys.join and self.completion.is_empty

    def _value(self) -> Any:
        events = self.events
        if events and all(isinstance(event, bytes) for event in events):
            return b"".join(events)
        if not self._keys.join:
            return "".join(events) if all(isinstance(e, str) for e in events) else events
        output = self.completion.output()
        if not (self._framing or self._has_fields):
            return output["text"]
        joined = Joined(output["text"])
        vars(joined).update(output, events=events, closing_text=self.completion.closing_text)
        return joined

    @property
    def _can_be_joined(self) -> bool:
        """A few unknown events among many with text are assumed to be extras, such as sources."""
        found = len(self.completion.pieces)
        is_as_the_plan_says = found and (self._keys.text or self._keys.event)
        return bool(self.layout or is_as_the_plan_says) or len(self.unknown) <= found

    def _check_end(self) -> None:
        ends, named = self._history.ends, self._keys.end
        seen = ends.get(self.layout, End.NONE)
        if not self.layout and not self.completion.pieces and any(ends.values()):
            seen = max(seen, End.MARKER)
        ends[self.layout] = max(ends.get(self.layout, End.NONE), self.end)
        if named is False:
            return
        if named and not self.end:
            raise BadReply("cut_off", f"the stream ended without {show(named)}")
        if not named and self.end < max(seen, End.MARKER if self._promises_end else End.NONE):
            whose = "the target's other streams have" if self.end < seen else "its layout has"
            raise BadReply(
                "cut_off",
                f"the stream stopped before the end marker that {whose}. If a whole stream may "
                "have none, set target.stream.end to false.",
            )

    def _begin(self, first_chunk: str | bytes) -> None:
        self._has_begun, data = True, _as_bytes(first_chunk)
        self._first_chunk = None if self._framing else first_chunk
        if not self._framing and is_bare_line(data):
            self._framing = BareLines()
        elif not (self._framing and self._framing.fits(data)):
            framing = apparent_framing(data)
            self._framing = framing and framing()

    def _add_token(self, event: Any, at_ms: float) -> bool:
        """A short cut for the usual event: one more token, of the same shape as the last."""
        if not (key := self._token_key):
            text = event if type(event) is str and not event.startswith("[") else None
        elif type(event) is not dict:
            return False
        elif key == OPENAI:
            text = only_text(event)
        else:
            text = event.get(key) if {**event, key: None} == self._token_shape else None
        if not (text and type(text) is str):
            return False
        self.events.append(event)
        self.completion.add_text(text, at_ms)
        return True

    def _add_data(self, name: str, data: str, at_ms: float) -> None:
        """Adds an event that was sent as text, which may be JSON."""
        # Among bare tokens, a citation such as [1] and a word in quotes are tokens too.
        starts = "{" if name in self._sent_as_text else ("{", "[", '"')
        decoded = json_or_none(data) if data.lstrip().startswith(starts) else None
        if isinstance(decoded, dict | list) and decoded:
            self._add_object(name, decoded, at_ms)
        elif decoded is not None and not isinstance(decoded, str) and (name or self._has_fields):
            self._add_text(name, "", at_ms)
        elif data.startswith(("{'", '{"')) and (self._has_fields or data.endswith("}")):
            if self._has_fields and role_of(name) is EventRole.TEXT:
                raise BadReply("bad_reply", f"an event is not JSON: {data}")
            self._add_text(name, data, at_ms, is_unknown=True)
        else:
            if decoded is None and data.strip():
                self._sent_as_text.add(name)
            self._add_text(name, decoded if isinstance(decoded, str) else data, at_ms)

    def _add_text(self, name: str, text: Any, at_ms: float, *, is_unknown: bool = False) -> None:
        role, parsed = role_of(name), ParsedEvent()
        if isinstance(text, bytes):
            parsed.text = text.decode(errors="replace")
        elif text == _DONE or (self._framing and text.strip() in _END_MARKERS):
            parsed.ends = self.is_over = not self._keys.end
        elif role is EventRole.ERROR or text[:7].upper() == "[ERROR]":
            parsed.failed = True
        elif role is EventRole.END:
            parsed.ends = self.is_over = not self._keys.end
            self.completion.closing_text += text
        elif role is EventRole.REASONING:
            parsed.reasoning = text
        elif role is EventRole.TEXT or name == self._keys.event:
            parsed.is_unknown, parsed.text = is_unknown, "" if is_unknown else text
        self._record(parsed, name, text, at_ms)

    def _add_object(self, name: str, event: Any, at_ms: float) -> None:
        # LangGraph gives each message with the place that it came from.
        is_pair = isinstance(event, list | tuple) and len(event) == 2
        inner = fields_of(event[0]) if is_pair else {}
        fields = inner if "response_metadata" in inner else fields_of(event)
        if "data" in fields and fields.keys() <= _SSE_FIELDS and isinstance(fields["data"], str):
            self._add_data(name_of(fields) or name, fields["data"], at_ms)
            return
        self._has_fields = True
        own_name = name_of(fields)
        name = name if name and name != "message" else own_name
        # An app may send every event under one name, and tell them apart in their data.
        role_name = own_name if own_name and role_of(name) is EventRole.TEXT else name
        parsed = read_known(fields) or read_own(role_name, fields)
        parsed.is_unknown |= not fields and role_of(name) is EventRole.TEXT
        parsed.failed |= reports_error(role_name, fields)
        parsed.failed |= is_pair and text_of(event[0]) == "error"
        if self._keys.text or (name and name == self._keys.event):
            self._use_plans_text(parsed, event, fields)
        self._record(parsed, name, event, at_ms)

    def _use_plans_text(self, parsed: ParsedEvent, event: Any, fields: Fields) -> None:
        if not self._keys.text:
            own = read_own("", fields)
            parsed.text, parsed.is_unknown = parsed.text or own.text, own.is_unknown
            return
        found = lookup(event, path_parts(self._keys.text))
        parsed.is_unknown = found is ABSENT and (parsed.is_unknown or bool(parsed.text))
        parsed.text = content_of(found, ParsedEvent()).text
        parsed.layout, parsed.may_be_status = "", False
        parsed.is_unknown |= not (parsed.text or found is ABSENT or found is None or found == "")

    def _record(self, parsed: ParsedEvent, name: str, event: Any, at_ms: float) -> None:
        keys = self._keys
        self.events.append(event)
        if keys.event and (name or "message") != keys.event:
            parsed.is_unknown |= bool(parsed.text)
            parsed.text = ""
        if keys.end:
            parsed.ends = matches(keys.end, name, event)
            self.is_over |= parsed.ends
            if parsed.ends and isinstance(event, str):
                parsed.text = ""
        has_tokens = self.completion.add(parsed, at_ms)
        failed = parsed.failed or self.completion.gave_up
        if failed or (keys.error and matches(keys.error, name, event)):
            raise BadReply("error_reported", event if isinstance(event, str) else show(event))
        if parsed.ends:
            self.end = max(self.end, End.MODELS_OWN if parsed.layout else End.MARKER)
        elif has_tokens:
            # An agent's stream holds several completions, and the last must end too.
            self.end = End.NONE
        elif parsed.is_unknown:
            self.unknown.append(event)
        self.layout = parsed.layout or self.layout
        self._promises_end |= parsed.promises_end
        self._token_key = None
        if parsed.text and not (parsed.ends or parsed.may_be_status or self._has_keys):
            self._expect_more_like(event, name, parsed)

    def _expect_more_like(self, event: Any, name: str, parsed: ParsedEvent) -> None:
        key = parsed.source.rpartition(" ")[2]
        if parsed.layout == OPENAI or (type(event) is str and not name):
            self._token_key = parsed.layout
        elif key and type(event) is dict and event.get(key) == parsed.text and not parsed.reasoning:
            self._token_key, self._token_shape = key, {**event, key: None}


class ChatStreamJoiner(StreamJoiner):
    """Joins a stream from an `openai` target, which must hold only a completion's chunks."""

    def _check_end(self) -> None:
        if not self.completion.finish_reason:
            raise BadReply("cut_off", "the stream ended with no finish reason")

    def _record(self, parsed: ParsedEvent, name: str, event: Any, at_ms: float) -> None:
        if parsed.layout != OPENAI:
            if isinstance(event, str) and (parsed.text.strip() or parsed.is_unknown):
                raise BadReply("bad_reply", f"it is not a chat completion: {event}")
            parsed = ParsedEvent(failed=parsed.failed)
        super()._record(parsed, name, event, at_ms)


def _as_bytes(chunk: str | bytes) -> bytes:
    return chunk if isinstance(chunk, bytes) else chunk.encode(errors="replace")
