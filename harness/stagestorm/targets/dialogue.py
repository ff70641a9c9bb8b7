"""Makes the calls of one request, and remembers what has been said."""

from collections.abc import Collection, Mapping
from typing import Any
from uuid import uuid4

from stagestorm.plan.cases import Case, Turn
from stagestorm.plan.checks import filled
from stagestorm.plan.plain_data import ABSENT, lookup, path_parts, plain, show
from stagestorm.plan.template import with_replies
from stagestorm.targets.base import Answer, Blocked, ConversationState, TargetCall
from stagestorm.targets.streams.joiner import Joined

_TEXT_PATHS = [
    path_parts(path)
    for path in (
        *("reply", "response", "answer", "text", "content", "message", "output", "result"),
        *("message.content", "choices.0.message.content"),
    )
]


class NoReply(Exception):
    """The conversation cannot go on, as the text of an answer was not found."""


class Dialogue:
    __slots__ = ("_case", "_messages", "_metadata", "_request", "_sent", "_session", "_session_id")

    def __init__(self, case: Case, request: int, metadata: Mapping[str, Any] | None = None) -> None:
        self._case = case
        self._request = request
        self._metadata = metadata
        self._session_id = uuid4() if case.turns else None
        self._session = ConversationState() if case.turns else None
        self._sent: Any = None
        self._messages = [
            {"role": said.role, "content": filled(said.content, request)} for said in case.messages
        ]

    def call(self, turn: Turn, due_at: float) -> TargetCall:
        """Raises NotInReply."""
        case, request = self._case, self._request
        metadata = filled(case.metadata, request) if case.metadata else {}
        if self._metadata:
            metadata.update(self._metadata)
        sent = filled(turn.input, request)
        if self._session:
            replies = self._session.replies
            sent = with_replies(sent, replies) if replies else sent
            self._sent = filled(sent, request)
        return TargetCall(
            request,
            due_at,
            sent,
            metadata,
            list(map(dict, self._messages)),
            None if case.extensions is None else filled(case.extensions, request),
            self._session_id,
            self._session,
            turn.expect,
        )

    def remember(
        self, result: Answer | Blocked, reply_path: str | None, stages: Collection[str]
    ) -> None:
        """Raises NoReply. A turn that was blocked was said all the same, but has no reply."""
        assert self._session
        said, output = self._sent, result.output
        events = reversed(getattr(output, "events", ())) if isinstance(output, Joined) else ()
        self._session.replies[:0] = [output, *events]
        if isinstance(said, list) and said and all(map(_is_message, said)):
            self._messages += said
        else:
            self._messages.append({"role": "user", "content": _as_text(said)})
        if isinstance(result, Answer):
            reply = _reply(result.output, reply_path, stages)
            self._messages.append({"role": "assistant", "content": _as_text(reply)})


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"role", "content"}


def _as_text(value: Any) -> str:
    return text if isinstance(text := plain(value), str) else show(value)


def _reply(output: Any, path: str | None, stages: Collection[str]) -> Any:
    try:
        if path is not None:
            found = lookup(output, path_parts(path))
        else:
            found = _text_in(_last_to_speak(output, stages) if stages else output)
    except Exception:
        # The target's own properties run here.
        found = ABSENT
    if found is not ABSENT:
        return found
    if path is not None:
        raise NoReply(f"target.reply is {path}, but the answer has nothing at that path.")
    raise NoReply(
        "the next turn needs the text of this answer. Set target.reply to its path in: "
        + show(output)
    )


def _last_to_speak(output: Mapping[str, Any], stages: Collection[str]) -> Any:
    """The data of the last stage that has any text, so not of one that was skipped or only counts.

    Going further back for a likely key would find the user's own words as often as the reply.
    """
    for stage in reversed(list(stages)):
        data = output.get(stage) or {}
        if _text_in(data) is not ABSENT or any(isinstance(item, str) for item in data.values()):
            return data
    return {}


def _text_in(answer: Any) -> Any:
    if isinstance(plain(answer), str | int | float):
        return answer
    found = (lookup(answer, parts) for parts in _TEXT_PATHS)
    return next((text for text in found if isinstance(text, str)), ABSENT)
