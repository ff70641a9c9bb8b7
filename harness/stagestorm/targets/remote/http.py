"""Any HTTP service as a target."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from stagestorm.plan.body import JSON, Body, body_of
from stagestorm.plan.remote import Http
from stagestorm.plan.target import StreamKeys
from stagestorm.plan.template import Placeholder, without_replies
from stagestorm.targets.base import Answer, Blocked, Call, Failure, Result
from stagestorm.targets.remote.client import Client
from stagestorm.targets.remote.reply import Reply
from stagestorm.targets.streams.completion import if_completion
from stagestorm.targets.streams.joiner import StreamHistory, StreamJoiner


class HttpTarget:
    stages: Collection[str] = ()

    def __init__(self, settings: Http, keys: StreamKeys, client: Client) -> None:
        self._client = client
        self._habits = StreamHistory(keys)
        self._first_body = self._later_body = None
        if settings.body is not None:
            content_type = settings.header("content-type")
            self._first_body = partial(
                _filled, body_of(without_replies(settings.body), content_type)
            )
            self._later_body = partial(_filled, body_of(settings.body, content_type))
        self._method = settings.method or ("GET" if settings.body is None else "POST")

    async def call(self, call: Call) -> Result:
        body = self._later_body if call.follows_a_reply else self._first_body
        return await self._client.send(self._method, call, body, partial(self._read, call))

    async def _read(self, call: Call, reply: Reply) -> Result:
        if self._habits.keys.join and (framing := await reply.framing()):
            stream = StreamJoiner(self._habits, call.due_at, framing())
            await reply.read_into(stream)
            stream.close()
            result = stream.result(call)
            if isinstance(result, Answer) and isinstance(result.output, bytes):
                result.output = result.output.decode(errors="replace")
        else:
            value = await reply.value(call.due_at)
            # With no media type, it may be a reply that is meant to have no body.
            is_empty = value == "" and bool(reply.media_type) and reply.is_streamed_text
            result = if_completion(value, call) or Answer(
                value, is_empty=is_empty and self._habits.keys.join
            )
        return Failure(result.stage, result.reason) if isinstance(result, Blocked) else result


def _filled(body: Body, values: Mapping[str, Any]) -> tuple[str, str]:
    template, content_type = body
    match template.parts:
        case [Placeholder() as whole] if not isinstance(whole.value(values), str):
            content_type = JSON
    return template.fill(values), content_type
