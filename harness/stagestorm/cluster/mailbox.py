"""A socket in the run's private folder that takes one connection."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from stagestorm.cluster.gate import Streams
from stagestorm.processes.supervisor import Supervisor


class Mailbox:
    link: Streams

    def __init__(self, address: str) -> None:
        self.address = address
        self.connected = asyncio.Event()

    async def is_connected(self) -> bool:
        return self.connected.is_set()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self.connected.is_set():
            writer.close()
        else:
            self.link = reader, writer
            self.connected.set()


@asynccontextmanager
async def mailbox(supervisor: Supervisor, name: str) -> AsyncIterator[Mailbox]:
    box = Mailbox(str(supervisor.scratch / f"{name}.control"))
    with closing(await asyncio.start_unix_server(box.accept, box.address)):
        try:
            yield box
        finally:
            if box.connected.is_set():
                box.link[1].close()
