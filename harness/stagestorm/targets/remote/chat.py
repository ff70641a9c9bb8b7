"""A chat-completions server as a target."""

import json
import os
import time
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from stagestorm.errors import Problem, SetupError
from stagestorm.masking import DEFAULT_KEY_VARIABLE
from stagestorm.plan.body import JSON, is_json
from stagestorm.plan.remote import OpenAI
from stagestorm.plan.target import StreamKeys
from stagestorm.plan.template import Template, as_json, as_text, json_parts, split, without_replies
from stagestorm.targets.base import BadReply, Call, Result
from stagestorm.targets.remote.client import Client
from stagestorm.targets.remote.reply import Reply
from stagestorm.targets.streams.completion import CompletionBuilder, filtered, result_of
from stagestorm.targets.streams.framing import ServerSentEvents, json_or_none
from stagestorm.targets.streams.joiner import ChatStreamJoiner, StreamHistory
from stagestorm.targets.streams.layouts import at, fields_of, read_known
from stagestorm.targets.streams.own_layout import reports_error
from stagestorm.targets.trace import CURRENT

_COMPLETIONS = "/chat/completions"
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_FILTER_CODES = ("content_filter", "content_policy_violation")


def chat_path(settings: OpenAI) -> str:
    base, mark, query = (settings.path if settings.location else "/v1").partition("?")
    return f"{base.rstrip('/').removesuffix(_COMPLETIONS)}{_COMPLETIONS}{mark}{query}"


def chat_headers(settings: OpenAI) -> dict[str, str]:
    """Raises SetupError."""
    name = settings.api_key_env or DEFAULT_KEY_VARIABLE
    key = "" if settings.logs_in else os.environ.get(name, "").strip()
    # A name that does not look like one may be the key itself.
    variable = f"the environment variable {name if name.isupper() else 'that it names'}"
    where = ("target", "openai", *(["api_key_env"] if settings.api_key_env else []))
    if settings.api_key_env and not key:
        raise SetupError(Problem(f"{variable} is not set, or is empty. Put the key in it.", where))
    if not (key.isascii() and key.isprintable()):
        raise SetupError(Problem(f"{variable} holds characters that no key has.", where))
    return {"Authorization": f"Bearer {key}"} if key else {}


class ChatTarget:
    stages: Collection[str] = ()

    def __init__(self, settings: OpenAI, client: Client) -> None:
        self._client = client
        self._streams = settings.stream
        self._habits = StreamHistory(StreamKeys())
        self._system = Template(split(settings.system, as_text)) if settings.system else None
        params = {
            "model": settings.model or ("simulated" if settings.simulate else None),
            "stream": settings.stream,
            "stream_options": {"include_usage": True} if settings.stream else None,
            **settings.params,
        }
        params = {key: value for key, value in params.items() if value is not None}
        self._first_params = Template(json_parts(without_replies(params)))
        self._later_params = Template(json_parts(params))

    async def call(self, call: Call) -> Result:
        read = partial(self._read, due_at=call.due_at)
        return await self._client.send("POST", call, self._body, read, _refused)

    def _body(self, values: Mapping[str, Any]) -> tuple[str, str]:
        params = self._later_params if values["reply"] else self._first_params
        body = json.loads(params.fill(values))
        # A trace has 0 for a request that failed, and no server takes that as a limit.
        body |= {limit: 1 for limit in _TOKEN_LIMITS if body.get(limit) == 0}
        system = [{"role": "system", "content": self._system.fill(values)}] if self._system else []
        return as_json({**body, "messages": [*system, *values["messages"]]}), JSON

    async def _read(self, reply: Reply, due_at: float) -> Result:
        # Some servers ignore `stream`, and some stream under the wrong content type.
        if reply.media_type == "text/event-stream" or (
            self._streams and not is_json(reply.media_type)
        ):
            stream = ChatStreamJoiner(self._habits, due_at, ServerSentEvents())
            await reply.read_into(stream)
            stream.close()
            completion = stream.completion
        else:
            completion = _whole(await reply.text(), (time.monotonic() - due_at) * 1000)
            if trace := CURRENT.get():
                trace.watch(completion)
        return result_of(completion, completion.output())


def _whole(text: str, at_ms: float) -> CompletionBuilder:
    fields, completion = fields_of(json_or_none(text)), CompletionBuilder()
    if said := read_known(fields):
        completion.add(said, at_ms)
    if reports_error("", fields) or completion.gave_up:
        raise BadReply("error_reported", text)
    if not (said and fields.get("choices")):
        raise BadReply("bad_reply", f"it is not a chat completion: {text}")
    completion.ended_ms = at_ms
    return completion


def _refused(reply: Reply, said: str) -> Result:
    """Azure and LiteLLM answer a filtered prompt with a 400."""
    if reply.status == 400 and at(json_or_none(said), "error", "code") in _FILTER_CODES:
        return filtered(CompletionBuilder().output() | {"finish_reason": "content_filter"})
    return reply.failure(said)
