"""Any HTTP service as a target."""

from collections.abc import Collection, Mapping
from typing import Any

from stagestorm.plan.body import JSON, body_of
from stagestorm.plan.remote import Http
from stagestorm.plan.template import Placeholder
from stagestorm.targets.base import Answer, Call, Result
from stagestorm.targets.remote.client import Client
from stagestorm.targets.remote.reply import Reply
from stagestorm.targets.remote.values import values_of


class HttpTarget:
    stages: Collection[str] = ()

    def __init__(self, settings: Http, client: Client) -> None:
        self._client = client
        self._body = None
        if settings.body is not None:
            self._body = body_of(settings.body, settings.header("content-type"))
        self._method = settings.method or ("POST" if self._body else "GET")

    async def call(self, call: Call) -> Result:
        body = self._filled if self._body else None
        return await self._client.send(self._method, values_of(call), body, _answer)

    def _filled(self, values: Mapping[str, Any]) -> tuple[str, str]:
        assert self._body
        template, content_type = self._body
        match template.parts:
            case [Placeholder() as whole] if not isinstance(whole.value(values), str):
                content_type = JSON
        return template.fill(values), content_type


async def _answer(reply: Reply) -> Result:
    return Answer(await reply.value())
