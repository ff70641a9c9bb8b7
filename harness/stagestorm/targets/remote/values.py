"""What a call gives to the placeholders of a request."""

from typing import Any

from stagestorm.plan.template import as_text
from stagestorm.targets.base import Call


def values_of(call: Call) -> dict[str, Any]:
    return {
        "input": call.input,
        "metadata": call.metadata,
        # Text, as it is in a case's checks, so that the two compare equal.
        "request_id": str(call.request),
        "reply": call.session.replies if call.session else (),
        "messages": [*call.messages, *_as_messages(call.input)],
    }


def _as_messages(said: Any) -> list[Any]:
    """An input may be messages already, or the parts of one, such as text and an image."""
    if isinstance(said, list) and said and all(isinstance(item, dict) for item in said):
        if all("role" in item for item in said):
            return said
        if all("type" in item for item in said):
            return [{"role": "user", "content": said}]
    return [{"role": "user", "content": as_text(said)}]
