import asyncio
from contextlib import closing, suppress

import pytest

from stagestorm.cluster import gate
from stagestorm.cluster.driver import address_to_join
from stagestorm.errors import SetupError
from stagestorm.processes.supervisor import LOOPBACK, Supervisor


async def exchange(streams):
    reader, writer = streams
    # If a refusal has already arrived, write_eof raises ENOTCONN, which is no ConnectionError.
    with closing(writer), suppress(OSError):
        writer.write(b"hello")
        writer.write_eof()
        return await reader.read()
    return b""


def test_only_the_token_opens_a_door_and_only_a_listed_one():
    heard = []

    async def shout(reader, writer):
        heard.append(await reader.read())
        with closing(writer):
            writer.write(heard[-1].upper())

    async def main(supervisor):
        behind, before = supervisor.reserve_port(), supervisor.reserve_port()
        right = gate.Pass(LOOPBACK, supervisor.reserve_port(), "a" * 64)
        wrong = gate.Pass(right.host, right.port, "a" * 63 + "b")
        async with (
            await asyncio.start_server(shout, LOOPBACK, behind),
            gate.start(supervisor, "gate", gate.Gate(right, [(LOOPBACK, behind)])),
            gate.start(supervisor, "tunnel", gate.Tunnel(right, {0: (LOOPBACK, before)})),
        ):
            assert await exchange(await gate.knock(wrong, 0)) == b""
            assert await exchange(await gate.knock(right, 1)) == b""
            assert await exchange(await asyncio.open_connection(LOOPBACK, before)) == b"HELLO"
            with pytest.raises(SetupError, match=f"cannot listen on port {behind}"):
                async with gate.start(supervisor, "x", gate.Tunnel(right, {0: (LOOPBACK, behind)})):
                    pass

    with Supervisor() as supervisor:
        asyncio.run(main(supervisor))
    assert heard == [b"hello"]


@pytest.mark.parametrize(
    "address", ["local", "ray://127.0.0.1:10001", "http://127.0.0.1:8265", "7", ""]
)
def test_an_address_that_would_not_join_as_a_node_is_refused(address, monkeypatch):
    with pytest.raises(SetupError, match="--ray must be `auto` or the HOST:PORT"):
        asyncio.run(address_to_join(address))
    monkeypatch.setenv("RAY_ADDRESS", address or "local")
    with pytest.raises(SetupError, match="RAY_ADDRESS must be"):
        asyncio.run(address_to_join("auto"))


def test_an_address_where_nothing_answers_is_refused_at_once():
    with Supervisor() as supervisor, pytest.raises(SetupError, match="Nothing answers"):
        asyncio.run(address_to_join(f"{LOOPBACK}:{supervisor.reserve_port()}"))
