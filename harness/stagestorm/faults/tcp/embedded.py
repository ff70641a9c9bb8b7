"""The proxy that stands in when there is no Toxiproxy: latency, timeout and disconnect only.

It serves the part of Toxiproxy's HTTP API that `ToxiproxyApi` uses, so one adapter drives both.
It has a process of its own, so that pauses in the coordinator add no latency.
"""

import asyncio
import random
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict

import uvloop
from aiohttp import web

from stagestorm.faults.tcp.toxics import GATES, LATENCY, TIMEOUT, Setting, Toxic
from stagestorm.processes.limits import allow_many_open_files

# Both are Toxiproxy's own, so a delayed connection has the same throughput behind either proxy.
_CHUNK_BYTES = 32 * 1024
_MAX_CHUNKS_HELD = 1024

_Held = asyncio.Queue[tuple[bytes, float]]
"""Chunks of a reply, each with the time that it arrived. An empty one is the end."""


class TcpRelay:
    """Relays one listening port as Toxiproxy would, through the toxics in `SERVED`."""

    # Buffers and gates guard against Toxiproxy's own hangs. Here they do nothing.
    SERVED = (LATENCY, LATENCY.buffer, GATES["downstream"], GATES["downstream"].buffer, TIMEOUT)

    def __init__(self, listen: tuple[str, int], upstream: tuple[str, int]) -> None:
        self.toxics: dict[Toxic, Setting] = {}
        self.bytes_from_clients = 0
        self._listen = listen
        self._upstream = upstream
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._toxics_changed = asyncio.Event()

    @property
    def enabled(self) -> bool:
        return self._server is not None

    async def enable(self) -> None:
        self._server = self._server or await asyncio.start_server(
            self._accept, *self._listen, backlog=socket.SOMAXCONN
        )

    def disable(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        self._close_connections()

    def set_toxic(self, toxic: Toxic, setting: Setting) -> None:
        self.toxics[toxic] = setting
        # Wakes the chunks that are waiting out a delay which may no longer hold.
        self._toxics_changed.set()
        self._toxics_changed.clear()

    def remove_toxic(self, toxic: Toxic) -> None:
        del self.toxics[toxic]
        if toxic == TIMEOUT:
            # Their streams have holes in them, so they must not carry on.
            self._close_connections()

    def _close_connections(self) -> None:
        for task, client in self._connections.items():
            client.transport.abort()
            task.cancel()

    def _accept(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        if not self.enabled:
            client.transport.abort()
            return
        task = asyncio.create_task(self._serve(from_client, client))
        self._connections[task] = client
        task.add_done_callback(self._connections.pop)

    async def _serve(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        try:
            from_upstream, upstream = await asyncio.open_connection(*self._upstream)
        except (OSError, UnicodeError) as error:
            print(f"Could not connect to {self._upstream}: {error}", file=sys.stderr)
            client.close()
            return
        held: _Held = asyncio.Queue(_MAX_CHUNKS_HELD)
        pumps = [
            asyncio.create_task(self._forward(from_client, upstream)),
            asyncio.create_task(self._hold(from_upstream, held, client)),
        ]
        try:
            with suppress(OSError):
                await self._reply(held, client)
                client.close()
                await client.wait_closed()
        finally:
            for pump in pumps:
                pump.cancel()
            client.transport.abort()
            upstream.transport.abort()

    async def _forward(self, source: asyncio.StreamReader, upstream: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while chunk := await source.read(_CHUNK_BYTES):
                self.bytes_from_clients += len(chunk)
                await _send(upstream, chunk)
        # Toxiproxy has no half-close either: the end of one direction ends the other.
        upstream.close()

    async def _hold(
        self, source: asyncio.StreamReader, held: _Held, client: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError):
            while chunk := await source.read(_CHUNK_BYTES):
                await held.put((chunk, time.monotonic()))
                # The queue is there for the delay; a slow client must not fill it too.
                await client.drain()
        await held.put((b"", 0.0))

    async def _reply(self, held: _Held, client: asyncio.StreamWriter) -> None:
        while True:
            chunk, arrived_at = await held.get()
            if not chunk:
                return
            await self._delay(arrived_at)
            if TIMEOUT not in self.toxics:
                await _send(client, chunk)

    async def _delay(self, arrived_at: float) -> None:
        """Wait out the latency, from a chunk's arrival so that delays in a queue do not add up."""
        draw = random.uniform(-1, 1)
        while setting := self.toxics.get(LATENCY):
            latency = setting.attributes
            delay_s = (latency["latency"] + draw * latency["jitter"]) / 1000
            if (left_s := arrived_at + delay_s - time.monotonic()) <= 0:
                return
            with suppress(TimeoutError):
                # uvloop would round a shorter wait to none, and this loop would spin.
                async with asyncio.timeout(max(left_s, 0.001)):
                    await self._toxics_changed.wait()


async def _send(writer: asyncio.StreamWriter, chunk: bytes) -> None:
    # uvloop raises RuntimeError, not OSError, on a write to a connection that has been lost.
    if writer.is_closing():
        raise ConnectionResetError
    writer.write(chunk)
    await writer.drain()


_RELAYS = web.AppKey("relays", dict[str, TcpRelay])

_routes = web.RouteTableDef()


@_routes.post("/proxies")
async def _create_proxy(request: web.Request) -> web.Response:
    body = await request.json()
    if body["name"] in request.app[_RELAYS]:
        raise web.HTTPConflict(text="proxy already exists")
    relay = TcpRelay(_address(body["listen"]), _address(body["upstream"]))
    await _enable(relay)
    request.app[_RELAYS][body["name"]] = relay
    return web.Response(status=201)


@_routes.get("/proxies/{proxy}")
async def _show_proxy(request: web.Request) -> web.Response:
    relay = _relay(request)
    toxics = [asdict(toxic) | asdict(setting) for toxic, setting in relay.toxics.items()]
    return web.json_response({"enabled": relay.enabled, "toxics": toxics})


@_routes.post("/proxies/{proxy}")
async def _update_proxy(request: web.Request) -> web.Response:
    if (await request.json())["enabled"]:
        await _enable(_relay(request))
    else:
        _relay(request).disable()
    return web.Response()


@_routes.post("/proxies/{proxy}/toxics")
async def _add_toxic(request: web.Request) -> web.Response:
    body = await request.json()
    toxic = Toxic(body["name"], body["type"], body["stream"])
    if toxic not in TcpRelay.SERVED:
        raise web.HTTPBadRequest(text=f"{toxic.name} needs the real Toxiproxy")
    _relay(request).set_toxic(toxic, Setting(body["attributes"], body["toxicity"]))
    return web.Response()


@_routes.post("/proxies/{proxy}/toxics/{toxic}")
async def _update_toxic(request: web.Request) -> web.Response:
    setting = Setting(**await request.json())
    _relay(request).set_toxic(_toxic(request), setting)
    return web.Response()


@_routes.delete("/proxies/{proxy}/toxics/{toxic}")
async def _remove_toxic(request: web.Request) -> web.Response:
    _relay(request).remove_toxic(_toxic(request))
    return web.Response(status=204)


@_routes.get("/metrics")
async def _metrics(request: web.Request) -> web.Response:
    lines = (
        f'toxiproxy_proxy_received_bytes_total{{direction="upstream",proxy="{name}"}} '
        f"{relay.bytes_from_clients}\n"
        for name, relay in request.app[_RELAYS].items()
    )
    return web.Response(text="".join(lines))


def _relay(request: web.Request) -> TcpRelay:
    if relay := request.app[_RELAYS].get(request.match_info["proxy"]):
        return relay
    raise web.HTTPNotFound(text="proxy not found")


def _toxic(request: web.Request) -> Toxic:
    for toxic in _relay(request).toxics:
        if toxic.name == request.match_info["toxic"]:
            return toxic
    raise web.HTTPNotFound(text="toxic not found")


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


async def _enable(relay: TcpRelay) -> None:
    try:
        await relay.enable()
    except OSError as error:
        raise web.HTTPInternalServerError(text=str(error)) from None


def main(address: str) -> None:
    allow_many_open_files()
    app = web.Application()
    app[_RELAYS] = {}
    app.add_routes(_routes)
    # With no signal handlers, SIGTERM ends it at once: there is nothing to save.
    loop = uvloop.new_event_loop()
    web.run_app(app, path=address, loop=loop, handle_signals=False, print=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
