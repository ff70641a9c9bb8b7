import asyncio
from contextlib import closing, suppress

import pytest
from msgspec.structs import replace

from stagestorm.engine import tunnel
from stagestorm.errors import SetupError
from stagestorm.hosts import LOOPBACK
from stagestorm.processes.supervisor import Supervisor


async def exchange(streams):
    reader, writer = streams
    # If a refusal has already arrived, write_eof raises ENOTCONN, which is no ConnectionError.
    with closing(writer), suppress(OSError):
        writer.write(b"hello")
        writer.write_eof()
        return await reader.read()
    return b""


def test_only_the_token_opens_a_route_and_only_a_listed_one():
    received = []

    async def shout(reader, writer):
        received.append(await reader.read())
        with closing(writer):
            writer.write(received[-1].upper())

    async def main(supervisor):
        service, entrance = supervisor.reserve_port(), supervisor.reserve_port()
        right = tunnel.Tunnel.new(LOOPBACK, supervisor.reserve_port(), [(LOOPBACK, service)])
        wrong = replace(right, token=right.token[:-1] + "x")
        # On one machine the client cannot take the service's own port, as it does on another.
        client = replace(right, routes=[(LOOPBACK, entrance)])
        async with (
            await asyncio.start_server(shout, LOOPBACK, service),
            tunnel.start(supervisor, right, server=True),
            tunnel.start(supervisor, client, server=False),
        ):
            assert await exchange(await tunnel.connect(wrong, 0)) == b""
            assert await exchange(await tunnel.connect(right, 1)) == b""
            assert await exchange(await asyncio.open_connection(LOOPBACK, entrance)) == b"HELLO"
            with pytest.raises(SetupError, match=f"cannot listen on port {service}"):
                async with tunnel.start(supervisor, right, server=False):
                    pass

    with Supervisor() as supervisor:
        asyncio.run(main(supervisor))
    assert received == [b"hello"]
