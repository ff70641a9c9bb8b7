"""What one event says, in the layouts of the providers and frameworks.

A reply that is not streamed is read as a stream of one event.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from stagestorm.targets.streams.fields import Fields, at, fields_of, items_of, text_of

OPENAI = "openai"


class ToolPiece(NamedTuple):
    slot: Any
    """What its later pieces will be known by, if not by `id`."""
    id: str | None
    name: str | None
    arguments: Any


class Said(msgspec.Struct, gc=False):
    layout: str = ""
    """Empty for an app's own."""
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    tools: Sequence[ToolPiece] = ()
    acts: bool = False
    """It holds something else than text, such as audio or a tool's work."""
    finish_reason: str = ""
    ends: bool = False
    promises_end: bool = False
    """A whole stream of this layout has an end."""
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


def read_known(event: Fields) -> Said | None:
    """None if it is in no layout that is known."""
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


def content_of(content: Any, said: Said) -> Said:
    """Adds a message's content, which is text or a list of parts."""
    if isinstance(content, str):
        said.text += content
    for position, item in enumerate(items_of(content)):
        part = {"text": item} if isinstance(item, str) else fields_of(item)
        kind = text_of(part.get("type"))
        thought = part.get("thinking") or part.get("reasoning") or part.get("summary")
        if "thinking" in kind or "reasoning" in kind or part.get("thought"):
            said.reasoning += content_of(thought or part.get("text"), Said()).text
        elif kind == "message":
            content_of(part.get("content"), said)
        elif kind == "refusal":
            said.refusal += text_of(part.get("refusal"))
        elif isinstance(part.get("text"), str):
            said.text += part["text"]
        elif call := part.get("functionCall") or part.get("function_call"):
            said.tools = [*said.tools, _tool(fields_of(call), position)]
        elif kind in ("tool_use", "function_call"):
            said.tools = [*said.tools, _tool(part, position)]
        else:
            said.acts |= any(part.values())
    return said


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


def _openai(event: Fields) -> Said | None:
    choices = items_of(event["choices"])
    choice = fields_of(choices[0]) if choices else {}
    is_choice = "delta" in choice or "message" in choice or "finish_reason" in choice
    is_usage = not choices and "usage" in event
    if not (is_choice or is_usage or "completion" in text_of(event.get("object"))):
        return None
    delta = choice.get("delta")
    reason = text_of(choice.get("finish_reason"))
    said = Said(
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
    said.reasoning = text_of(message.get("reasoning_content") or message.get("reasoning"))
    said.refusal = text_of(message.get("refusal"))
    said.acts = bool(message.get("audio") or message.get("images"))
    if calls := message.get("tool_calls"):
        said.tools = _tools(calls)
    elif call := message.get("function_call"):
        said.tools = _tools([call])
    return content_of(message.get("content") if message else choice.get("text"), said)


_ANTHROPIC_EVENTS = frozenset(
    f"{part}_{step}" for part in ("message", "content_block") for step in ("start", "delta", "stop")
)


def _anthropic(kind: str, event: Fields) -> Said | None:
    delta, block = fields_of(event.get("delta")), fields_of(event.get("content_block"))
    if kind == "message":
        reason = text_of(event["stop_reason"])
        said = Said("anthropic", finish_reason=reason, ends=True, is_whole=True)
        said.usage = event.get("usage")
        return content_of(event.get("content"), said)
    # Apps borrow these names for events of their own.
    if not delta if kind.endswith("_delta") else kind == "message_start" and "message" not in event:
        return None
    said = Said(
        "anthropic",
        text_of(delta.get("text")),
        text_of(delta.get("thinking")),
        finish_reason=text_of(delta.get("stop_reason")),
        promises_end=True,
        usage=event.get("usage"),
    )
    said.ends = kind == "message_stop" or bool(said.finish_reason)
    slot = event.get("index") if isinstance(event.get("index"), int) else 0
    if text_of(block.get("type")).endswith("tool_use"):
        said.tools = [_tool(block, slot)._replace(arguments=None)]
    elif piece := delta.get("partial_json"):
        said.tools = [ToolPiece(slot, None, None, piece)]
    return said


def _responses(kind: str, event: Fields) -> Said:
    response = fields_of(event.get("response")) if kind else event
    status, delta = text_of(response.get("status")), text_of(event.get("delta"))
    said = Said(
        "responses",
        finish_reason=text_of(at(response, "incomplete_details", "reason")),
        ends=kind in ("response.completed", "response.incomplete", "response.done", ""),
        promises_end=True,
        failed=kind == "response.failed" or status in ("failed", "cancelled"),
        usage=response.get("usage"),
        # One that is run in the background has no output yet.
        is_whole=not kind and status not in ("queued", "in_progress"),
    )
    if not kind:
        content_of(response.get("output"), said)
    elif kind in ("response.output_text.delta", "response.text.delta"):
        said.text = delta
    elif kind == "response.refusal.delta":
        said.refusal = delta
    elif "reasoning" in kind:
        said.reasoning = delta
    elif kind == "response.output_item.done" and at(event, "item", "type") != "message":
        content_of([event.get("item")], said).reasoning = ""
    else:
        said.acts = bool(delta)
    return said


def _langchain(kind: str, event: Fields) -> Said:
    """Whether it has an end depends on the model behind it."""
    about = fields_of(event["response_metadata"])
    reason = text_of(about.get("finish_reason") or about.get("stop_reason"))
    extra = fields_of(event.get("additional_kwargs"))
    said = Said(
        "langchain",
        reasoning=text_of(extra.get("reasoning_content")),
        refusal=text_of(extra.get("refusal")),
        acts=any(extra.get(key) for key in ("function_call", "tool_calls", "audio", "parsed")),
        finish_reason=reason,
        ends=bool(reason or about.get("done") or about.get("status") == "completed"),
        usage=event.get("usage_metadata"),
        is_whole=kind == "ai",
    )
    content_of(event.get("content"), said)
    said.tools = _tools(event.get("tool_call_chunks") or event.get("tool_calls"))
    return said


def _ollama(event: Fields) -> Said | None:
    message = fields_of(event.get("message")) or event
    text = message.get("content") or event.get("response", event.get("message"))
    if not (isinstance(text, str) or "content" in message):
        return None
    return Said(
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


def _gemini(event: Fields) -> Said | None:
    candidate = fields_of(next(iter(items_of(event.get("candidates"))), None))
    reason = text_of(candidate.get("finishReason") or candidate.get("finish_reason"))
    feedback = fields_of(event.get("promptFeedback") or event.get("prompt_feedback"))
    if feedback.get("blockReason") or feedback.get("block_reason"):
        reason = "content_filter"
    parts = at(candidate, "content", "parts")
    usage = fields_of(event.get("usageMetadata") or event.get("usage_metadata"))
    if not (reason or parts or usage):
        return None
    said = Said("gemini", finish_reason=reason, ends=bool(reason), promises_end=True)
    said.is_whole = said.ends
    if count := usage.get("candidatesTokenCount") or usage.get("candidates_token_count"):
        said.usage = {"output_tokens": count}
    return content_of(parts, said)


_BEDROCK_EVENTS = frozenset(
    ("messageStart", "contentBlockStart", "contentBlockDelta", "messageStop", "stopReason")
)


def _bedrock(event: Fields) -> Said | None:
    if "stopReason" in event:
        if (content := at(event, "output", "message", "content")) is None:
            return None
        reason = text_of(event["stopReason"])
        return content_of(content, Said("bedrock", finish_reason=reason, ends=True, is_whole=True))
    delta = fields_of(at(event, "contentBlockDelta", "delta"))
    return Said(
        "bedrock",
        text_of(delta.get("text")),
        text_of(at(delta, "reasoningContent", "text")),
        acts="toolUse" in delta,
        finish_reason=text_of(at(event, "messageStop", "stopReason")),
        ends="messageStop" in event,
        promises_end=True,
    )
