"""Builds one answer from its parsed events, times its tokens, and decides its result."""

from itertools import pairwise
from typing import Any

import msgspec

from stagestorm.plan.plain_data import show
from stagestorm.record.rows import Exchange
from stagestorm.targets.base import Answer, Blocked, CallResult, Failure, TargetCall
from stagestorm.targets.streams.framing import NOT_JSON, json_or_none
from stagestorm.targets.streams.layouts import (
    FINISH_REASON_KEYS,
    ParsedEvent,
    ToolPiece,
    at,
    fields_of,
    read_known,
)

EMPTY = Failure("empty_answer", "it has no text and no tool call")

# A reply that has none of these keys is not a completion.
_COMPLETION_KEYS = {"choices", "candidates", "stop_reason", "stopReason", "response_metadata"}
_COMPLETION_KEYS |= {"done", "object", "promptFeedback", "error"}
_FAILED_REASONS = {"error", "abort", "insufficient_system_resource", "overloaded", "network_error"}
_FAILED_REASONS |= {"server_error", "timeout", "cancelled", "error_limit"}
_FAILED_REASONS |= {"malformed_function_call", "malformed_model_output", "malformed_tool_use"}
_FILTERED_REASONS = {"content_filter", "content-filter", "content_filtered", "guardrail_intervened"}
_FILTERED_REASONS |= {"refusal", "safety", "prohibited_content", "blocklist", "spii", "recitation"}
_FILTERED_REASONS |= {"error_toxic"}


class Piece(msgspec.Struct, gc=False):
    at_ms: float
    text: str


class CompletionBuilder:
    """Collects the parts of one answer. Times count from when the request was due."""

    def __init__(self, *, streamed: bool = False) -> None:
        self.ended_ms: float | None = None
        """Set once the answer is known to be whole."""
        self.finish_reason: str | None = None
        self.usage: Any = None
        self.model: str | None = None
        self._streamed = streamed
        self.closing_text = ""
        """The text of the end event: a last piece, a corrected answer or a farewell."""
        self._source = ""
        self._texts: list[Piece] = []
        self._statuses: list[Piece] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._other_tokens_ms: list[float] = []
        self._tool_calls: list[dict[str, Any]] = []
        self._slots: dict[Any, dict[str, Any]] = {}
        self._has_other_content = False

    def add(self, parsed: ParsedEvent, at_ms: float) -> bool:
        """Returns whether the event held any tokens. One that gives only the role does not."""
        self.finish_reason = parsed.finish_reason or self.finish_reason
        self.usage, self.model = parsed.usage or self.usage, parsed.model or self.model
        if parsed.text and not parsed.layout and self._repeats_the_text(parsed):
            return False
        if parsed.text:
            (self._statuses if parsed.may_be_status else self._texts).append(
                Piece(at_ms, parsed.text)
            )
            self._source = parsed.source
            if parsed.ends and parsed.may_be_status and self._texts:
                self.closing_text += parsed.text
        if parsed.reasoning:
            self._reasoning.append(parsed.reasoning)
        if parsed.refusal:
            self._refusal.append(parsed.refusal)
        for piece in parsed.tools:
            self._add_tool_piece(piece)
        self._has_other_content |= parsed.acts
        others = bool(
            parsed.reasoning or parsed.refusal or parsed.tools or (parsed.acts and parsed.layout)
        )
        if others and not parsed.text:
            self._other_tokens_ms.append(at_ms)
        return others or bool(parsed.text and not parsed.may_be_status)

    def add_text(self, text: str, at_ms: float) -> None:
        """A short cut for an event like the last one, which holds only text."""
        self._texts.append(Piece(at_ms, text))

    @property
    def pieces(self) -> list[Piece]:
        return self._texts or self._statuses

    @property
    def gave_up(self) -> bool:
        return (self.finish_reason or "").lower() in _FAILED_REASONS

    @property
    def is_filtered(self) -> bool:
        return (self.finish_reason or "").lower() in _FILTERED_REASONS

    @property
    def is_empty(self) -> bool:
        """Reasoning alone is no answer."""
        has_text = any(piece.text.strip() for piece in self.pieces)
        return not (has_text or self._refusal or self._tool_calls or self._has_other_content)

    def keep_only_what_was_added(self) -> None:
        """Drops the repeats, if each event held all the text so far."""
        pieces = self.pieces
        texts = [piece.text for piece in pieces]
        grows = len(texts) > 2 and len(texts[0]) < len(texts[-1])
        if grows and all(later.startswith(earlier) for earlier, later in pairwise(texts)):
            added = [later[len(earlier) :] for earlier, later in pairwise(["", *texts])]
            pieces[:] = [Piece(p.at_ms, new) for p, new in zip(pieces, added, strict=True) if new]

    def output(self) -> dict[str, Any]:
        return {
            "text": "".join([piece.text for piece in self.pieces]),
            "reasoning": "".join(self._reasoning),
            "refusal": "".join(self._refusal),
            "finish_reason": self.finish_reason,
            "usage": self.usage,
            "model": self.model,
            "tool_calls": [_finished(call) for call in self._tool_calls],
        }

    def exchange(self, status: int | None) -> Exchange:
        """The timings so far. The token rate is set only once the answer is whole."""
        times_ms = sorted([piece.at_ms for piece in self.pieces] + self._other_tokens_ms)
        usage = fields_of(self.usage)
        tokens = _count(usage.get("completion_tokens", usage.get("output_tokens")))
        if not tokens and self._streamed:
            tokens = len(times_ms)
        gap_ms = longest_ms = None
        if len(times_ms) > 1:
            # Reasoning that is not sent is done before the first token, not between tokens.
            details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
            hidden = 0 if self._reasoning else _count(at(details, "reasoning_tokens")) or 0
            sent = max((tokens or 0) - hidden, len(times_ms))
            gap_ms = (times_ms[-1] - times_ms[0]) / (sent - 1)
            longest_ms = max([later - earlier for earlier, later in pairwise(times_ms)])
        per_s = tokens / self.ended_ms * 1000 if tokens is not None and self.ended_ms else None
        first_ms = times_ms[0] if times_ms else None
        return Exchange(status, first_ms, gap_ms, longest_ms, tokens, per_s)

    def _repeats_the_text(self, parsed: ParsedEvent) -> bool:
        """Many apps send the whole text once more, in a last event of another shape."""
        if not (parsed.ends or parsed.source != self._source):
            return False
        return parsed.text.strip() == "".join([piece.text for piece in self.pieces]).strip() != ""

    def _add_tool_piece(self, piece: ToolPiece) -> None:
        call = self._slots.get((piece.slot, piece.id)) if piece.id else None
        if call is None:
            call = self._slots.get(piece.slot)
            if call is None or _begins_another(piece, call):
                self._tool_calls.append(call := {"id": None, "name": None, "arguments": []})
        self._slots[piece.slot] = self._slots[piece.slot, piece.id] = call
        call["id"], call["name"] = call["id"] or piece.id, call["name"] or piece.name
        if (arguments := piece.arguments) is not None:
            if not isinstance(arguments, str):
                arguments = msgspec.json.encode(arguments, enc_hook=str).decode()
            call["arguments"].append(arguments)


def filtered(output: Any) -> Blocked:
    return Blocked("content_filter", "the server's filter stopped the answer", output)


def result_of(
    completion: CompletionBuilder, output: Any, call: TargetCall | None = None
) -> CallResult:
    """A filtered answer counts as blocked, unless the case of `call` checks the finish reason."""
    if completion.is_filtered:
        return Answer(output) if call and call.checks(*FINISH_REASON_KEYS) else filtered(output)
    if completion.is_empty:
        reason = completion.finish_reason
        return Failure(EMPTY.kind, f"{EMPTY.message}, and its finish reason is {show(reason)}")
    return Answer(output)


def if_completion(value: Any, call: TargetCall) -> CallResult | None:
    """The result of a completion or a provider's error that came in one piece. Else None."""
    fields = fields_of(value)
    if fields.keys().isdisjoint(_COMPLETION_KEYS):
        return None
    if len(fields) == 1 and at(fields, "error", "message") and not call.checks("error"):
        return Failure("error_reported", show(value))
    parsed = read_known(fields)
    if parsed is None or not (parsed.is_whole or parsed.failed):
        return None
    completion = CompletionBuilder()
    completion.add(parsed, 0.0)
    if parsed.failed or completion.gave_up or fields.get("error"):
        return Failure("error_reported", show(value))
    return result_of(completion, value, call)


def _begins_another(piece: ToolPiece, call: dict[str, Any]) -> bool:
    """Some servers give every call the index 0, and some give none of them an id."""
    if not (piece.name and call["name"]):
        return False
    if piece.id and call["id"]:
        return bool(piece.id != call["id"])
    is_whole = isinstance(json_or_none("".join(call["arguments"])), dict)
    return piece.name != call["name"] or (is_whole and piece.arguments not in (None, ""))


def _count(count: Any) -> int | None:
    # A count too large for its Parquet column must not crash the run.
    return count if type(count) is int and 0 <= count < 2**32 else None


def _finished(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are not JSON stay text, so a path into them fails its check."""
    text = "".join(call["arguments"])
    try:
        return {**call, "arguments": msgspec.json.decode(text)}
    except NOT_JSON:
        return {**call, "arguments": text}
