"""Puts together what the events of one answer said, and times its tokens."""

from itertools import pairwise
from typing import Any

import msgspec

from stagestorm.record.rows import Exchange
from stagestorm.targets.streams.fields import at, fields_of
from stagestorm.targets.streams.framing import NOT_JSON, json_or_none
from stagestorm.targets.streams.layouts import Said, ToolPiece

_GAVE_UP = {"error", "abort", "insufficient_system_resource", "overloaded", "network_error"}
_GAVE_UP |= {"server_error", "timeout", "cancelled", "error_limit"}
_GAVE_UP |= {"malformed_function_call", "malformed_model_output", "malformed_tool_use"}
_FILTERED = {"content_filter", "content-filter", "content_filtered", "guardrail_intervened"}
_FILTERED |= {"refusal", "safety", "prohibited_content", "blocklist", "spii", "recitation"}
_FILTERED |= {"error_toxic"}


class Piece(msgspec.Struct, gc=False):
    at_ms: float
    text: str


class Completion:
    """Times count from when the request was due."""

    def __init__(self, *, streamed: bool = False) -> None:
        self.ended_ms: float | None = None
        """Set once the answer is known to be whole."""
        self.finish_reason: str | None = None
        self.usage: Any = None
        self.model: str | None = None
        self._streamed = streamed
        self.last_words = ""
        """What the end said, which may be a last piece, a corrected answer or a farewell."""
        self._source = ""
        self._texts: list[Piece] = []
        self._statuses: list[Piece] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._other_tokens_ms: list[float] = []
        self._tool_calls: list[dict[str, Any]] = []
        self._slots: dict[Any, dict[str, Any]] = {}
        self._acted = False

    def add(self, said: Said, at_ms: float) -> bool:
        """Whether it held any tokens. The chunk that gives only the role does not."""
        self.finish_reason = said.finish_reason or self.finish_reason
        self.usage, self.model = said.usage or self.usage, said.model or self.model
        if said.text and not said.layout and self._is_said_again(said):
            return False
        if said.text:
            (self._statuses if said.may_be_status else self._texts).append(Piece(at_ms, said.text))
            self._source = said.source
            if said.ends and said.may_be_status and self._texts:
                self.last_words += said.text
        if said.reasoning:
            self._reasoning.append(said.reasoning)
        if said.refusal:
            self._refusal.append(said.refusal)
        for piece in said.tools:
            self._add_tool_piece(piece)
        self._acted |= said.acts
        others = bool(said.reasoning or said.refusal or said.tools or (said.acts and said.layout))
        if others and not said.text:
            self._other_tokens_ms.append(at_ms)
        return others or bool(said.text and not said.may_be_status)

    def add_text(self, text: str, at_ms: float) -> None:
        """More text from where the last came, and nothing else."""
        self._texts.append(Piece(at_ms, text))

    @property
    def pieces(self) -> list[Piece]:
        return self._texts or self._statuses

    @property
    def gave_up(self) -> bool:
        return (self.finish_reason or "").lower() in _GAVE_UP

    @property
    def is_filtered(self) -> bool:
        return (self.finish_reason or "").lower() in _FILTERED

    @property
    def is_empty(self) -> bool:
        """Reasoning alone is no answer."""
        has_text = any(piece.text.strip() for piece in self.pieces)
        return not (has_text or self._refusal or self._tool_calls or self._acted)

    def keep_only_what_was_added(self) -> None:
        """For apps that send all the text so far each time."""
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
        """What is known so far. There is a rate only once the answer is whole."""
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

    def _is_said_again(self, said: Said) -> bool:
        """Many apps send the whole text once more, in a last event of another shape."""
        if not (said.ends or said.source != self._source):
            return False
        return said.text.strip() == "".join([piece.text for piece in self.pieces]).strip() != ""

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


def _begins_another(piece: ToolPiece, call: dict[str, Any]) -> bool:
    """Some servers give every call the index 0, and some give none of them an id."""
    if not (piece.name and call["name"]):
        return False
    if piece.id and call["id"]:
        return bool(piece.id != call["id"])
    is_whole = isinstance(json_or_none("".join(call["arguments"])), dict)
    return piece.name != call["name"] or (is_whole and piece.arguments not in (None, ""))


def _count(count: Any) -> int | None:
    # A count that no table could hold must not take the run down.
    return count if type(count) is int and 0 <= count < 2**32 else None


def _finished(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are not JSON stay text, so a path into them fails its check."""
    text = "".join(call["arguments"])
    try:
        return {**call, "arguments": msgspec.json.decode(text)}
    except NOT_JSON:
        return {**call, "arguments": text}
