"""Puts a chat completion together from its chunks, and times its tokens."""

from typing import Any

import msgspec
from msgspec import Struct

from stagestorm.record.rows import Exchange
from stagestorm.targets.base import Answer, Blocked, Result
from stagestorm.targets.remote.reply import NOT_JSON, BadReply

_GAVE_UP = ("error", "abort")


class _Part(Struct):
    text: str | None = None


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Message(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    model: str | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Completion:
    """A reply that is not streamed is one chunk. Times count from when the request was due."""

    def __init__(self, status: int) -> None:
        self.has_message = False
        self.finish_reason: str | None = None
        self._status = status
        self._said: dict[str, list[str]] = {"text": [], "reasoning": [], "refusal": []}
        self._tool_calls: dict[int | str, dict[str, Any]] = {}
        self._usage: dict[str, Any] | None = None
        self._model: str | None = None
        self._pieces = 0
        self._first_ms: float | None = None
        self._last_ms = self._longest_gap_ms = 0.0

    def add(self, data: bytes, at_ms: float) -> None:
        try:
            chunk = _decode(data)
        except NOT_JSON as error:
            message = f"it is not a chat completion ({error}): {data.decode(errors='replace')}"
            raise BadReply("bad_reply", message) from None
        choice = chunk.choices[0] if chunk.choices else _Choice()
        if chunk.error or chunk.object == "error" or choice.finish_reason in _GAVE_UP:
            raise BadReply("error_reported", data.decode(errors="replace"))
        self._usage, self._model = chunk.usage or self._usage, chunk.model or self._model
        self.finish_reason = choice.finish_reason or self.finish_reason
        if said := choice.delta or choice.message:
            self.has_message = True
            if self._keep(said):
                self._time(at_ms)

    def exchange(self, *, streamed: bool, ended_ms: float | None = None) -> Exchange:
        """What is known so far. There is a rate only once the reply has ended."""
        tokens = _count(self._usage, "completion_tokens")
        if not tokens and streamed:
            tokens = self._pieces
        gap_ms = longest_ms = None
        if self._first_ms is not None and self._pieces > 1:
            # Reasoning that is not sent is done before the first token, not between tokens.
            details = (self._usage or {}).get("completion_tokens_details")
            hidden = 0 if self._said["reasoning"] else _count(details, "reasoning_tokens") or 0
            sent = max((tokens or 0) - hidden, self._pieces)
            gap_ms, longest_ms = (self._last_ms - self._first_ms) / (sent - 1), self._longest_gap_ms
        per_s = tokens / ended_ms * 1000 if tokens is not None and ended_ms else None
        return Exchange(self._status, self._first_ms, gap_ms, longest_ms, tokens, per_s)

    def result(self) -> Result:
        output = {
            **{key: "".join(pieces) for key, pieces in self._said.items()},
            "finish_reason": self.finish_reason,
            "usage": self._usage,
            "model": self._model,
            "tool_calls": [_finished(call) for call in self._tool_calls.values()],
        }
        if self.finish_reason == "content_filter":
            return Blocked("content_filter", "the server's filter stopped the answer", output)
        return Answer(output)

    def _keep(self, said: _Message) -> bool:
        """Whether it held any tokens. The chunk that gives only the role does not."""
        text, reasoning = said.content, said.reasoning_content or said.reasoning
        if isinstance(text, list):
            text = "".join(part.text or "" for part in text)
        for key, piece in (("text", text), ("reasoning", reasoning), ("refusal", said.refusal)):
            if piece:
                self._said[key].append(piece)
        for position, call in enumerate(said.tool_calls or ()):
            self._keep_tool_call(call, position)
        return bool(text or reasoning or said.refusal or said.tool_calls)

    def _keep_tool_call(self, call: _ToolCall, position: int) -> None:
        key = (call.id or position) if call.index is None else call.index
        kept = self._tool_calls.setdefault(key, {"id": None, "name": None, "arguments": []})
        function = call.function or _Function()
        kept["id"], kept["name"] = kept["id"] or call.id, kept["name"] or function.name
        if (piece := function.arguments) is not None:
            kept["arguments"].append(
                piece if isinstance(piece, str) else msgspec.json.encode(piece).decode()
            )

    def _time(self, at_ms: float) -> None:
        if self._first_ms is None:
            self._first_ms = at_ms
        else:
            self._longest_gap_ms = max(self._longest_gap_ms, at_ms - self._last_ms)
        self._last_ms = at_ms
        self._pieces += 1


def _count(usage: Any, key: str) -> int | None:
    count = usage.get(key) if isinstance(usage, dict) else None
    # A count that no table could hold must not take the run down.
    return count if type(count) is int and 0 <= count < 2**32 else None


def _finished(call: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are not JSON stay text, so a path into them fails its check."""
    text = "".join(call["arguments"])
    try:
        return {**call, "arguments": msgspec.json.decode(text)}
    except NOT_JSON:
        return {**call, "arguments": text}
