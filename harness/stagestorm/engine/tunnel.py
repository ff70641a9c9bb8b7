"""The way from a cluster's other machines to the services on the coordinator's loopback.

    a node's loopback ─► tunnel client ═══ network ═══► tunnel server ─► the coordinator's loopback

The server is the only part of Stagestorm that listens beyond loopback. A client first sends the
run's token and the number of a route, both of fixed length, so nothing is parsed before the token
has matched. The routes are fixed when the server starts, so not even the token leads elsewhere.

Each end is a process of its own, or the target's calls would wait for a busy coordinator.
"""

import asyncio
import hmac
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Self

import msgspec
import uvloop

from stagestorm.processes.limits import allow_many_open_files
from stagestorm.processes.rpc import Streams
from stagestorm.processes.supervisor import Child, Supervisor, python_module

Connect = Callable[[asyncio.StreamReader], Awaitable[Streams]]

_CONNECT_TIMEOUT_S = 10.0
_START_TIMEOUT_S = 120.0
_BACKLOG = 4096


class Tunnel(msgspec.Struct, frozen=True):
    host: str
    port: int
    token: str
    routes: list[tuple[str, int]]
    """The client listens at each of these addresses, and the server connects to the same one."""

    @classmethod
    def new(cls, host: str, port: int, routes: Iterable[tuple[str, int]]) -> Self:
        return cls(host, port, token_hex(32), list(dict.fromkeys(routes)))


@asynccontextmanager
async def start(supervisor: Supervisor, tunnel: Tunnel, *, server: bool) -> AsyncIterator[Child]:
    """Starts one end. Raises SetupError."""
    name = "tunnel-server" if server else "tunnel"
    # The token goes in a private file, as a command line is public.
    settings = supervisor.scratch / f"{name}.json"
    settings.write_bytes(msgspec.json.encode((tunnel, server)))

    async def listening() -> bool:
        return not settings.exists()

    command = python_module(__name__, str(settings))
    async with supervisor.start(name, command, grace_s=0, trusted=True) as child:
        await child.until_ready(listening, _START_TIMEOUT_S)
        yield child


async def connect(tunnel: Tunnel, route: int) -> Streams:
    """Raises OSError."""
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(tunnel.host, tunnel.port)
    writer.write(tunnel.token.encode() + route.to_bytes(2))
    return reader, writer


async def _authenticate(tunnel: Tunnel, reader: asyncio.StreamReader) -> Streams:
    token = tunnel.token.encode()
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        shown = await reader.readexactly(len(token) + 2)
    route = int.from_bytes(shown[-2:])
    if not hmac.compare_digest(shown[:-2], token) or route >= len(tunnel.routes):
        raise PermissionError
    return await asyncio.open_connection(*tunnel.routes[route])


async def _connect_route(tunnel: Tunnel, route: int, _: asyncio.StreamReader) -> Streams:
    return await connect(tunnel, route)


async def _relay(
    onward: Connect, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with closing(writer), suppress(OSError, EOFError):
        far_reader, far_writer = await onward(reader)
        with closing(far_writer):
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    while (data := await source.read(1 << 16)) and not sink.is_closing():
        sink.write(data)
        await sink.drain()
    if not sink.is_closing():
        sink.write_eof()


async def _listen(host: str, port: int, onward: Connect) -> asyncio.Server:
    relays: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relays.add(task := asyncio.create_task(_relay(onward, reader, writer)))
        task.add_done_callback(relays.discard)

    try:
        return await asyncio.start_server(accept, host, port, backlog=_BACKLOG)
    except OSError as error:
        sys.exit(f"It cannot listen on port {port} of {host}: {error.strerror}")


async def _serve(tunnel: Tunnel, is_server: bool, on_listening: Callable[[], None]) -> None:
    if is_server:
        servers = [await _listen(tunnel.host, tunnel.port, partial(_authenticate, tunnel))]
    else:
        servers = [
            await _listen(host, port, partial(_connect_route, tunnel, route))
            for route, (host, port) in enumerate(tunnel.routes)
        ]
    on_listening()
    await asyncio.gather(*(server.serve_forever() for server in servers))


if __name__ == "__main__":
    allow_many_open_files()
    _settings = Path(sys.argv[1])
    _tunnel, _is_server = msgspec.json.decode(_settings.read_bytes(), type=tuple[Tunnel, bool])
    uvloop.run(_serve(_tunnel, _is_server, _settings.unlink))
