"""Adds the target kind `websocket`: it sends a case's input as one message, and reads one back."""

from contextlib import asynccontextmanager
from functools import partial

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
        # With a fault on `target`, the place to connect to is a proxy, not the server's address.
        server, (host, port) = context.route.address(self), context.route.connect_to(self)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            connect = partial(
                session.ws_connect,
                f"{server.scheme}://{host}:{port}{self.path}",
                headers={"Host": f"{server.host}:{server.port}"},
                server_hostname=server.host,
            )
            yield WebSocketTarget(connect, self.field)


class WebSocketTarget(OpenTarget):
    def __init__(self, connect, field):
        self.connect, self.field = connect, field

    async def call(self, call):
        async with self.connect() as socket:
            await socket.send_json({self.field: call.input})
            return Answer(await socket.receive_json())
