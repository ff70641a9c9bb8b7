"""A proxy server that the run starts, and that takes its proxies along when it ends."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from stagestorm.faults.toxiproxy_api import ToxiproxyApi
from stagestorm.services.supervisor import LOOPBACK, Child, Supervisor, python_module

_START_TIMEOUT_S = 30.0
_GRACE_S = 0.5


@dataclass(frozen=True)
class OwnServer:
    api: ToxiproxyApi
    process: Child

    async def create(self, dependency: str, port: int, upstream: str) -> str:
        """The name of a new proxy, from `port` on loopback to `upstream`."""
        # The prefix keeps a dependency named `..` from being read as a step in a URL's path.
        name = f"to-{dependency}"
        await self.api.create(name, f"{LOOPBACK}:{port}", upstream)
        return name


@asynccontextmanager
async def own_server(supervisor: Supervisor, binary: Path | None) -> AsyncIterator[OwnServer]:
    """Run Toxiproxy's server on loopback or, with no `binary`, the embedded proxy."""
    port = supervisor.reserve_port()
    if binary:
        name = "toxiproxy"
        command = [str(binary), "-host", LOOPBACK, "-port", str(port), "-proxy-metrics"]
    else:
        name = "embedded-proxy"
        command = python_module("stagestorm.faults.embedded", LOOPBACK, str(port))
    # At any lower level, Toxiproxy logs every connection.
    env = {**os.environ, "LOG_LEVEL": "error"}
    async with supervisor.start(name, command, env=env, grace_s=_GRACE_S, trusted=True) as process:
        # Toxiproxy runs on if its port was taken, so an answer there could be a stranger's.
        await process.until_ready(
            lambda: asyncio.to_thread(_listens, process, port), _START_TIMEOUT_S
        )
        yield OwnServer(ToxiproxyApi(LOOPBACK, port), process)


def _listens(child: Child, port: int) -> bool:
    """Whether `child` listens on `port`, or one of its children if it is a shim."""
    try:
        leader = psutil.Process(child.pid)
        return any(
            connection.laddr == (LOOPBACK, port) and connection.status == psutil.CONN_LISTEN
            for process in (leader, *leader.children(recursive=True))
            for connection in process.net_connections("tcp4")
        )
    except psutil.Error:
        return False
