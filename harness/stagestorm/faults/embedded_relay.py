"""The embedded proxy's data path: one listening port, relayed as Toxiproxy would relay it."""

import asyncio
import random
import socket
import sys
import time
from contextlib import suppress

from stagestorm.faults.tcp.toxics import GATES, LATENCY, TIMEOUT, Setting, Toxic

# Both are Toxiproxy's own, so a delayed connection has the same throughput behind either proxy.
_CHUNK_BYTES = 32 * 1024
_MAX_CHUNKS_HELD = 1024

_Held = asyncio.Queue[tuple[bytes, float]]
"""Chunks of a reply, each with the time that it arrived. An empty one is the end."""


class Relay:
    """Leads from one address to another, through the toxics in `SERVED`."""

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
        # Toxiproxy knows no half-close either: the end of one direction ends the other.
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
