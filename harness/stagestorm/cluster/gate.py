"""The one way between a cluster's nodes and the coordinator's loopback.

    a node's loopback ─► tunnel ═══ network ═══► gate ─► the coordinator's loopback

The gate is all of ours that listens beyond loopback. A caller first sends the run's token and the
number of a door, both of fixed length, so nothing is parsed before the token has matched. The
doors are listed when the gate starts, so that not even the token leads anywhere else.

Each end is a process of its own, or the target's calls would wait for a busy coordinator.
"""

import asyncio
import hmac
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import msgspec
import uvloop

from stagestorm.processes.limits import allow_many_open_files
from stagestorm.processes.supervisor import Child, Supervisor, python_module

Door = str | tuple[str, int]
"""The path of a Unix socket, or a host and port."""
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Reach = Callable[[asyncio.StreamReader], Awaitable[Streams]]

_KNOCK_TIMEOUT_S = 10.0
_START_TIMEOUT_S = 120.0
_BACKLOG = 4096


class Pass(msgspec.Struct, frozen=True):
    host: str
    port: int
    token: str


class Gate(msgspec.Struct, frozen=True, tag=True):
    at: Pass
    doors: list[Door]


class Tunnel(msgspec.Struct, frozen=True, tag=True):
    to: Pass
    entrances: dict[int, Door]
    """Where to listen for each door."""


async def knock(gate: Pass, door: int) -> Streams:
    """Raises OSError."""
    async with asyncio.timeout(_KNOCK_TIMEOUT_S):
        reader, writer = await asyncio.open_connection(gate.host, gate.port)
    writer.write(gate.token.encode() + door.to_bytes(2))
    return reader, writer


@asynccontextmanager
async def start(supervisor: Supervisor, name: str, end: Gate | Tunnel) -> AsyncIterator[Child]:
    """Raises SetupError. The token goes by a private file, as a command line is public."""
    orders = supervisor.scratch / f"{name}.json"
    orders.write_bytes(msgspec.json.encode(end))

    async def listening() -> bool:
        return not orders.exists()

    command = python_module(__name__, str(orders))
    async with supervisor.start(name, command, grace_s=0, trusted=True) as child:
        await child.until_ready(listening, _START_TIMEOUT_S)
        yield child


async def _admit(gate: Gate, reader: asyncio.StreamReader) -> Streams:
    token = gate.at.token.encode()
    async with asyncio.timeout(_KNOCK_TIMEOUT_S):
        shown = await reader.readexactly(len(token) + 2)
    number = int.from_bytes(shown[-2:])
    if not hmac.compare_digest(shown[:-2], token) or number >= len(gate.doors):
        raise PermissionError
    if isinstance(door := gate.doors[number], str):
        return await asyncio.open_unix_connection(door)
    return await asyncio.open_connection(*door)


async def _join(reach: Reach, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError, EOFError):
        far_reader, far_writer = await reach(reader)
        with closing(far_writer):
            await asyncio.gather(_pour(reader, far_writer), _pour(far_reader, writer))


async def _pour(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    while (data := await source.read(1 << 16)) and not sink.is_closing():
        sink.write(data)
        await sink.drain()
    if not sink.is_closing():
        sink.write_eof()


async def _listen(door: Door, reach: Reach) -> asyncio.Server:
    serving: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        serving.add(task := asyncio.create_task(_join(reach, reader, writer)))
        task.add_done_callback(serving.discard)

    if isinstance(door, str):
        return await asyncio.start_unix_server(accept, door)
    try:
        return await asyncio.start_server(accept, *door, backlog=_BACKLOG)
    except OSError as error:
        sys.exit(f"It cannot listen on port {door[1]} of {door[0]}: {error.strerror}")


async def _serve(end: Gate | Tunnel, on_listening: Callable[[], None]) -> None:
    if isinstance(end, Gate):
        servers = [await _listen((end.at.host, end.at.port), partial(_admit, end))]
    else:
        servers = [
            await _listen(entrance, partial(_through, end.to, door))
            for door, entrance in end.entrances.items()
        ]
    on_listening()
    await asyncio.gather(*(server.serve_forever() for server in servers))


async def _through(gate: Pass, door: int, _: asyncio.StreamReader) -> Streams:
    return await knock(gate, door)


if __name__ == "__main__":
    allow_many_open_files()
    _orders = Path(sys.argv[1])
    uvloop.run(
        _serve(msgspec.json.decode(_orders.read_bytes(), type=Gate | Tunnel), _orders.unlink)
    )
