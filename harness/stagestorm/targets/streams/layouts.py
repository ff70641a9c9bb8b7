"""Parses one event of a stream, in the layout of a known provider or framework.

A reply that is not streamed is read as a stream of one event.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import msgspec

from stagestorm.plan.plain_data import attributes_of, is_opaque

Fields = Mapping[str, Any]

OPENAI = "openai"
FINISH_REASON_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason")


class ToolPiece(NamedTuple):
    slot: Any
    """Identifies the call in later pieces that have no `id`."""
    id: str | None
    name: str | None
    arguments: Any


class ParsedEvent(msgspec.Struct, gc=False):
    """What one event adds to the answer, whatever its layout."""

    layout: str = ""
    """Empty for an app's own layout."""
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    tools: Sequence[ToolPiece] = ()
    acts: bool = False
    """It holds something other than text, such as audio or a tool's work."""
    finish_reason: str = ""
    ends: bool = False
    promises_end: bool = False
    """A complete stream in this layout has an end marker."""
    failed: bool = False
    usage: Any = None
    model: str = ""
    is_whole: bool = False
    """It is a whole completion, not a chunk of one."""
    source: str = ""
    """The name of the event, and the key that its text was under."""
    may_be_status: bool = False
    """Its text is under a key that is also used for progress reports."""
    is_unknown: bool = False


UNPARSED_TOKEN = ParsedEvent("any", acts=True)
"""Stands for a chunk that is timed as a token, whatever it holds."""


def fields_of(value: Any) -> Fields:
    """An event's fields, be it JSON data or an SDK's object. Empty if it has none."""
    if type(value) is dict or isinstance(value, Mapping):
        return value
    if value is None or isinstance(value, str | list | int | float):
        return {}
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else {}
    stored = getattr(value, "__dict__", None)
    if not stored or next(iter(stored)).startswith("_"):
        return {} if is_opaque(value) else attributes_of(value)
    # A short cut, since this runs for every token.
    return {**stored, **(getattr(value, "__pydantic_extra__", None) or {})}


def at(value: Any, *keys: str) -> Any:
    """The value under these keys, or None."""
    for key in keys:
        value = fields_of(value).get(key)
    return value


def items_of(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else ()


def text_of(value: Any) -> str:
    """The value if it is text, or else an empty string."""
    if type(value) is str:
        return value
    if isinstance(value, Enum):
        value = value.value
    return value if isinstance(value, str) else ""


def read_known(event: Fields) -> ParsedEvent | None:
    """None if the event is in no known layout."""
    if "choices" in event:
        return _openai(event)
    kind = text_of(event.get("type"))
    if kind in _ANTHROPIC_EVENTS or (kind == "message" and {"stop_reason", "content"} <= {*event}):
        return _anthropic(kind, event)
    # The Agents SDK and OpenAI's `stream` method wrap the provider's events.
    if kind in ("raw_response_event", "chunk") and (
        inner := event.get("data") or event.get("chunk")
    ):
        return read_known(fields_of(inner))
    if kind.startswith("response.") or (event.get("object") == "response" and "output" in event):
        return _responses(kind, event)
    if "response_metadata" in event and kind in ("ai", "AIMessageChunk"):
        return _langchain(kind, event)
    if event.get("event") == "on_chat_model_stream":
        return read_known(fields_of(at(event, "data", "chunk")))
    if "done" in event and "model" in event:
        return _ollama(event)
    if "candidates" in event or "promptFeedback" in event:
        return _gemini(event)
    return None if event.keys().isdisjoint(_BEDROCK_EVENTS) else _bedrock(event)


def only_text(event: dict[str, Any]) -> Any:
    """The text of an OpenAI chunk that has nothing else."""
    try:
        (choice,) = event["choices"]
        delta = choice["delta"]
        is_last = choice.get("finish_reason") or event.get("usage")
        if is_last or event.get("error") or choice.get("error"):
            return None
        others = len(delta) > 1 and any(v for k, v in delta.items() if k not in ("content", "role"))
        return None if others else delta["content"]
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def content_of(content: Any, parsed: ParsedEvent) -> ParsedEvent:
    """Adds a message's content, which is text or a list of parts."""
    if isinstance(content, str):
        parsed.text += content
    for position, item in enumerate(items_of(content)):
        part = {"text": item} if isinstance(item, str) else fields_of(item)
        kind = text_of(part.get("type"))
        thought = part.get("thinking") or part.get("reasoning") or part.get("summary")
        if "thinking" in kind or "reasoning" in kind or part.get("thought"):
            parsed.reasoning += content_of(thought or part.get("text"), ParsedEvent()).text
        elif kind == "message":
            content_of(part.get("content"), parsed)
        elif kind == "refusal":
            parsed.refusal += text_of(part.get("refusal"))
        elif isinstance(part.get("text"), str):
            parsed.text += part["text"]
        elif call := part.get("functionCall") or part.get("function_call"):
            parsed.tools = [*parsed.tools, _tool(fields_of(call), position)]
        elif kind in ("tool_use", "function_call"):
            parsed.tools = [*parsed.tools, _tool(part, position)]
        else:
            parsed.acts |= any(part.values())
    return parsed


def _tool(call: Fields, position: Any) -> ToolPiece:
    function = fields_of(call.get("function")) or call
    given = (function.get(key) for key in ("arguments", "args", "input"))
    return ToolPiece(
        index if isinstance(index := call.get("index"), int) else position,
        text_of(call.get("call_id") or call.get("id")) or None,
        text_of(function.get("name")) or None,
        next((arguments for arguments in given if arguments is not None), None),
    )


def _tools(calls: Any) -> list[ToolPiece]:
    return [_tool(fields_of(call), position) for position, call in enumerate(items_of(calls))]


def _openai(event: Fields) -> ParsedEvent | None:
    choices = items_of(event["choices"])
    choice = fields_of(choices[0]) if choices else {}
    is_choice = "delta" in choice or "message" in choice or "finish_reason" in choice
    is_usage = not choices and "usage" in event
    if not (is_choice or is_usage or "completion" in text_of(event.get("object"))):
        return None
    delta = choice.get("delta")
    reason = text_of(choice.get("finish_reason"))
    parsed = ParsedEvent(
        OPENAI,
        finish_reason=reason,
        ends=bool(reason),
        promises_end=True,
        failed=bool(choice.get("error")),
        usage=event.get("usage"),
        model=text_of(event.get("model")),
        is_whole=delta is None,
    )
    message = fields_of(delta or choice.get("message"))
    parsed.reasoning = text_of(message.get("reasoning_content") or message.get("reasoning"))
    parsed.refusal = text_of(message.get("refusal"))
    parsed.acts = bool(message.get("audio") or message.get("images"))
    if calls := message.get("tool_calls"):
        parsed.tools = _tools(calls)
    elif call := message.get("function_call"):
        parsed.tools = _tools([call])
    return content_of(message.get("content") if message else choice.get("text"), parsed)


_ANTHROPIC_EVENTS = frozenset(
    f"{part}_{step}" for part in ("message", "content_block") for step in ("start", "delta", "stop")
)


def _anthropic(kind: str, event: Fields) -> ParsedEvent | None:
    delta, block = fields_of(event.get("delta")), fields_of(event.get("content_block"))
    if kind == "message":
        reason = text_of(event["stop_reason"])
        parsed = ParsedEvent("anthropic", finish_reason=reason, ends=True, is_whole=True)
        parsed.usage = event.get("usage")
        return content_of(event.get("content"), parsed)
    # Apps borrow these names for events of their own.
    if not delta if kind.endswith("_delta") else kind == "message_start" and "message" not in event:
        return None
    parsed = ParsedEvent(
        "anthropic",
        text_of(delta.get("text")),
        text_of(delta.get("thinking")),
        finish_reason=text_of(delta.get("stop_reason")),
        promises_end=True,
        usage=event.get("usage"),
    )
    parsed.ends = kind == "message_stop" or bool(parsed.finish_reason)
    slot = event.get("index") if isinstance(event.get("index"), int) else 0
    if text_of(block.get("type")).endswith("tool_use"):
        parsed.tools = [_tool(block, slot)._replace(arguments=None)]
    elif piece := delta.get("partial_json"):
        parsed.tools = [ToolPiece(slot, None, None, piece)]
    return parsed


def _responses(kind: str, event: Fields) -> ParsedEvent:
    response = fields_of(event.get("response")) if kind else event
    status, delta = text_of(response.get("status")), text_of(event.get("delta"))
    parsed = ParsedEvent(
        "responses",
        finish_reason=text_of(at(response, "incomplete_details", "reason")),
        ends=kind in ("response.completed", "response.incomplete", "response.done", ""),
        promises_end=True,
        failed=kind == "response.failed" or status in ("failed", "cancelled"),
        usage=response.get("usage"),
        # A response that runs in the background has no output yet.
        is_whole=not kind and status not in ("queued", "in_progress"),
    )
    if not kind:
        content_of(response.get("output"), parsed)
    elif kind in ("response.output_text.delta", "response.text.delta"):
        parsed.text = delta
    elif kind == "response.refusal.delta":
        parsed.refusal = delta
    elif "reasoning" in kind:
        parsed.reasoning = delta
    elif kind == "response.output_item.done" and at(event, "item", "type") != "message":
        content_of([event.get("item")], parsed).reasoning = ""
    else:
        parsed.acts = bool(delta)
    return parsed


def _langchain(kind: str, event: Fields) -> ParsedEvent:
    """Whether the stream has an end marker depends on the model behind it."""
    about = fields_of(event["response_metadata"])
    reason = text_of(about.get("finish_reason") or about.get("stop_reason"))
    extra = fields_of(event.get("additional_kwargs"))
    parsed = ParsedEvent(
        "langchain",
        reasoning=text_of(extra.get("reasoning_content")),
        refusal=text_of(extra.get("refusal")),
        acts=any(extra.get(key) for key in ("function_call", "tool_calls", "audio", "parsed")),
        finish_reason=reason,
        ends=bool(reason or about.get("done") or about.get("status") == "completed"),
        usage=event.get("usage_metadata"),
        is_whole=kind == "ai",
    )
    content_of(event.get("content"), parsed)
    parsed.tools = _tools(event.get("tool_call_chunks") or event.get("tool_calls"))
    return parsed


def _ollama(event: Fields) -> ParsedEvent | None:
    message = fields_of(event.get("message")) or event
    text = message.get("content") or event.get("response", event.get("message"))
    if not (isinstance(text, str) or "content" in message):
        return None
    return ParsedEvent(
        "ollama",
        text_of(text),
        text_of(message.get("thinking")),
        tools=_tools(message.get("tool_calls")),
        finish_reason=text_of(event.get("done_reason")),
        ends=bool(event["done"]),
        promises_end=True,
        usage={"output_tokens": event["eval_count"]} if event.get("eval_count") else None,
        is_whole=bool(event["done"]),
    )


def _gemini(event: Fields) -> ParsedEvent | None:
    candidate = fields_of(next(iter(items_of(event.get("candidates"))), None))
    reason = text_of(candidate.get("finishReason") or candidate.get("finish_reason"))
    feedback = fields_of(event.get("promptFeedback") or event.get("prompt_feedback"))
    if feedback.get("blockReason") or feedback.get("block_reason"):
        reason = "content_filter"
    parts = at(candidate, "content", "parts")
    usage = fields_of(event.get("usageMetadata") or event.get("usage_metadata"))
    if not (reason or parts or usage):
        return None
    parsed = ParsedEvent("gemini", finish_reason=reason, ends=bool(reason), promises_end=True)
    parsed.is_whole = parsed.ends
    if count := usage.get("candidatesTokenCount") or usage.get("candidates_token_count"):
        parsed.usage = {"output_tokens": count}
    return content_of(parts, parsed)


_BEDROCK_EVENTS = frozenset(
    ("messageStart", "contentBlockStart", "contentBlockDelta", "messageStop", "stopReason")
)


def _bedrock(event: Fields) -> ParsedEvent | None:
    if "stopReason" in event:
        if (content := at(event, "output", "message", "content")) is None:
            return None
        reason = text_of(event["stopReason"])
        return content_of(
            content, ParsedEvent("bedrock", finish_reason=reason, ends=True, is_whole=True)
        )
    delta = fields_of(at(event, "contentBlockDelta", "delta"))
    return ParsedEvent(
        "bedrock",
        text_of(delta.get("text")),
        text_of(at(delta, "reasoningContent", "text")),
        acts="toolUse" in delta,
        finish_reason=text_of(at(event, "messageStop", "stopReason")),
        ends="messageStop" in event,
        promises_end=True,
    )
