"""Sends the turns of one request to the target, and keeps the messages exchanged so far."""

from collections.abc import Collection, Mapping
from typing import Any
from uuid import uuid4

from stagestorm.plan.cases import Case, Turn
from stagestorm.plan.checks import filled
from stagestorm.plan.plain_data import ABSENT, lookup, path_parts, plain, show
from stagestorm.plan.template import NotInReply, with_replies
from stagestorm.targets.base import (
    HARNESS,
    Answer,
    BadReply,
    Blocked,
    CallResult,
    ConversationState,
    Failure,
    OpenTarget,
    TargetCall,
    Trace,
)
from stagestorm.targets.streams.joiner import Joined
from stagestorm.worker.watch import hand_over

_TEXT_PATHS = [
    path_parts(path)
    for path in (
        *("reply", "response", "answer", "text", "content", "message", "output", "result"),
        *("message.content", "choices.0.message.content"),
    )
]


class NoReply(Exception):
    """The conversation cannot go on, because the text of an answer was not found."""


class Conversation:
    """Most cases have a single turn. `owner` is the `code_name` of the target's kind."""

    def __init__(
        self,
        target: OpenTarget,
        owner: str,
        case: Case,
        request: int,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._target = target
        self._owner = owner
        self._case = case
        self._request = request
        self._metadata = metadata
        self._session_id = uuid4() if case.turns else None
        self._session = ConversationState() if case.turns else None
        self._sent: Any = None
        self._messages = [
            {"role": old.role, "content": filled(old.content, request)} for old in case.messages
        ]

    async def send(self, turn: Turn, due_at: float, trace: Trace) -> CallResult:
        """Whatever the target raises is returned as a Failure."""
        try:
            call = self._next_call(turn, due_at)
        except NotInReply as error:
            return Failure.not_in_reply(error)
        hand_over(self._owner)
        try:
            result = await self._target.call(call)
        except BadReply as bad:
            result = bad.failure
        except GeneratorExit:
            raise
        except BaseException as error:
            # Even SystemExit and CancelledError are the target's own failure.
            result = Failure.of(error)
        hand_over(HARNESS)
        # A target that noticed a skipped stage, and says that it fell back, has hidden nothing.
        if trace.bypass_errors and not (isinstance(result, Failure) or trace.used_fallback):
            for stage, reason in trace.bypass_errors.items():
                if stage not in self._target.stages:
                    return Failure.bypassed(stage, reason)
        return result

    def _next_call(self, turn: Turn, due_at: float) -> TargetCall:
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

    def remember(self, result: Answer | Blocked, reply_path: str | None) -> None:
        """Raises NoReply. A blocked turn adds the user's message, but no reply."""
        assert self._session
        sent, output = self._sent, result.output
        events = reversed(getattr(output, "events", ())) if isinstance(output, Joined) else ()
        self._session.replies[:0] = [output, *events]
        if isinstance(sent, list) and sent and all(map(_is_message, sent)):
            self._messages += sent
        else:
            self._messages.append({"role": "user", "content": _as_text(sent)})
        if isinstance(result, Answer):
            reply = _reply(result.output, reply_path, self._target.stages)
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
            found = _text_in(_last_stage_with_text(output, stages) if stages else output)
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


def _last_stage_with_text(output: Mapping[str, Any], stages: Collection[str]) -> Any:
    """The data of the last stage that has any text. Skipped stages and counters have none.

    Searching earlier stages for a likely key would find the user's input as often as the reply.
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
