"""A chat-completions server as a target."""

import asyncio
import json
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp

from stagestorm.errors import Problem, SetupError
from stagestorm.masking import DEFAULT_KEY_VARIABLE
from stagestorm.plan.body import JSON, is_json
from stagestorm.plan.remote import OpenAI
from stagestorm.plan.template import Template, as_json, as_text, json_parts, split
from stagestorm.targets.base import Call, Result
from stagestorm.targets.remote.client import Client
from stagestorm.targets.remote.completion import Completion
from stagestorm.targets.remote.reply import BadReply, Reply, note
from stagestorm.targets.remote.sse import EventParser
from stagestorm.targets.remote.values import values_of

_COMPLETIONS = "/chat/completions"
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_END_OF_BODY_WAIT_S = 0.01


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
        self._system = Template(split(settings.system, as_text)) if settings.system else None
        params = {
            "model": settings.model or ("simulated" if settings.simulate else None),
            "stream": settings.stream,
            "stream_options": {"include_usage": True} if settings.stream else None,
            **settings.params,
        }
        self._params = Template(json_parts({k: v for k, v in params.items() if v is not None}))

    async def call(self, call: Call) -> Result:
        read = partial(self._read, due_at=call.due_at)
        return await self._client.send("POST", values_of(call), self._body, read)

    def _body(self, values: Mapping[str, Any]) -> tuple[str, str]:
        body = json.loads(self._params.fill(values))
        # A trace has 0 for a request that failed, and no server takes that as a limit.
        body |= {limit: 1 for limit in _TOKEN_LIMITS if body.get(limit) == 0}
        system = [{"role": "system", "content": self._system.fill(values)}] if self._system else []
        return as_json({**body, "messages": [*system, *values["messages"]]}), JSON

    async def _read(self, reply: Reply, due_at: float) -> Result:
        completion = Completion(reply.status)
        # Some servers ignore `stream`, and some stream under the wrong content type.
        streamed = reply.media_type == "text/event-stream" or (
            self._streams and not is_json(reply.media_type)
        )
        if streamed:
            await _read_stream(reply, completion, due_at)
        else:
            text = await reply.text()
            completion.add(text.encode(), _ms_since(due_at))
            if not completion.has_message:
                raise BadReply("bad_reply", f"it has no message: {text}")
        note(completion.exchange(streamed=streamed, ended_ms=_ms_since(due_at)))
        return completion.result()


async def _read_stream(reply: Reply, completion: Completion, due_at: float) -> None:
    parser, done = EventParser(), False
    while not done:
        chunk = await reply.chunk()
        at_ms, done = _ms_since(due_at), not chunk
        try:
            for name, data in parser.feed(chunk) if chunk else parser.end():
                if name == b"error":
                    raise BadReply("error_reported", data.decode(errors="replace"))
                if data == b"[DONE]":
                    done = True
                    break
                if name != b"ping":
                    completion.add(data, at_ms)
        finally:
            note(completion.exchange(streamed=True))
    if not completion.finish_reason:
        raise BadReply("cut_off", "the stream ended with no finish reason")
    if chunk:
        # The connection can be used again only if the body's end is read. But the answer is
        # whole, so a server that holds the stream open is not waited for.
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_END_OF_BODY_WAIT_S):
                await reply.chunk()


def _ms_since(moment_at: float) -> float:
    return (time.monotonic() - moment_at) * 1000
