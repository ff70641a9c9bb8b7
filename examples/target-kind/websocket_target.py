"""Adds the target kind `websocket`: it sends a case's input as one message, and reads one back."""

from contextlib import asynccontextmanager

import aiohttp

from stagestorm.plugins import Answer, Observable, OpenTarget, ServerKind


class WebSocketKind(ServerKind):
    plan_key = "websocket"
    unobservable = ServerKind.unobservable | {
        Observable.TOKENS: "a websocket target's answer is one message, so it has no {metric}.",
        Observable.BLOCKS: "no answer of a websocket target counts as blocked.",
    }

    field: str = "input"  # A key of the plan, beside the inherited `url` and `service`.

    @asynccontextmanager
    async def open(self, context):
        host, port = context.route.connect_to(self)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            yield WebSocketTarget(session, f"ws://{host}:{port}{self.path}", self.field)


class WebSocketTarget(OpenTarget):
    def __init__(self, session, url, field):
        self.session, self.url, self.field = session, url, field

    async def call(self, call):
        async with self.session.ws_connect(self.url) as socket:
            await socket.send_json({self.field: call.input})
            return Answer(await socket.receive_json())
