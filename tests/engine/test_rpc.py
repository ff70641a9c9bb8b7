import asyncio
import socket
from contextlib import closing

import pytest

from stagestorm.errors import Problem, SetupError
from stagestorm.processes import rpc
from stagestorm.processes.wire import Rows
from stagestorm.record.rows import EventRow


class Served:
    def __init__(self):
        self.notes, self.released = [], asyncio.Event()

    def note(self, value):
        self.notes.append(value)

    async def echo(self, value):
        return value

    async def wait(self):
        await self.released.wait()
        return "released"

    async def release(self):
        self.released.set()

    async def fail(self, ours):
        raise SetupError(Problem("bad", ("target",))) if ours else KeyError(lambda: "unpicklable")


def connected(scenario):
    async def main():
        near, far = [await asyncio.open_unix_connection(sock=each) for each in socket.socketpair()]
        with (
            closing(rpc.RpcConnection(*near)) as ours,
            closing(rpc.RpcConnection(*far, Served())) as theirs,
        ):
            await asyncio.wait_for(scenario(ours, theirs), 30)

    asyncio.run(main())


def test_calls_start_in_order_and_do_not_wait_for_one_another():
    async def scenario(ours, theirs):
        ours.notify("note", 1)
        assert await asyncio.gather(ours.proxy.wait(), ours.proxy.release()) == ["released", None]
        assert theirs.serving.notes == [1]

    connected(scenario)


def test_rows_arrive_with_their_types():
    async def scenario(ours, _):
        echoed = await ours.proxy.echo(
            rows := Rows(events=[EventRow(1.5, "actor.died", "actor-0")])
        )
        assert (echoed, type(echoed.events[0])) == (rows, EventRow)

    connected(scenario)


def test_our_errors_are_raised_as_they_are_and_others_as_their_traceback():
    async def scenario(ours, _):
        with pytest.raises(SetupError) as refused:
            await ours.proxy.fail(True)
        assert refused.value.problems == (Problem("bad", ("target",)),)
        with pytest.raises(rpc.RemoteError) as failed:
            await ours.proxy.fail(False)
        assert failed.value.summary.startswith("KeyError")

    connected(scenario)


def test_a_call_fails_when_the_other_end_goes_and_so_does_every_later_one():
    async def scenario(ours, theirs):
        waiting = asyncio.create_task(ours.proxy.wait())
        await ours.proxy.echo(None)
        theirs.close()
        for call in (waiting, ours.proxy.echo(None)):
            with pytest.raises(rpc.ConnectionLost):
                await call

    connected(scenario)


def test_a_failed_notification_is_raised_to_whoever_serves_it():
    async def scenario(ours, theirs):
        ours.notify("note")
        with pytest.raises(TypeError):
            await theirs.wait_closed()

    connected(scenario)
