"""A completion that came in one piece, as JSON or as an SDK's object."""

from typing import Any

from stagestorm.plan.checks import show
from stagestorm.targets.base import Answer, Blocked, Call, Failure, Result
from stagestorm.targets.streams.completion import Completion
from stagestorm.targets.streams.fields import at, fields_of
from stagestorm.targets.streams.layouts import read_known

EMPTY = Failure("empty_answer", "it has no text and no tool call")

_TELLING_KEYS = {"choices", "candidates", "stop_reason", "stopReason", "response_metadata"}
_TELLING_KEYS |= {"done", "object", "promptFeedback", "error"}
_REASON_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason")


def filtered(output: Any) -> Blocked:
    return Blocked("content_filter", "the server's filter stopped the answer", output)


def result_of(completion: Completion, output: Any, call: Call | None = None) -> Result:
    """With `call`, a case that checks the finish reason decides what a filtered answer is."""
    if completion.is_filtered:
        return Answer(output) if call and call.checks(*_REASON_KEYS) else filtered(output)
    if completion.is_empty:
        reason = completion.finish_reason
        return Failure(EMPTY.kind, f"{EMPTY.message}, and its finish reason is {show(reason)}")
    return Answer(output)


def if_completion(value: Any, call: Call) -> Result | None:
    """What a completion, or a provider's error, comes to. None for any other value."""
    fields = fields_of(value)
    if fields.keys().isdisjoint(_TELLING_KEYS):
        return None
    if len(fields) == 1 and at(fields, "error", "message") and not call.checks("error"):
        return Failure("error_reported", show(value))
    said = read_known(fields)
    if said is None or not (said.is_whole or said.failed):
        return None
    completion = Completion()
    completion.add(said, 0.0)
    if said.failed or completion.gave_up or fields.get("error"):
        return Failure("error_reported", show(value))
    return result_of(completion, value, call)
