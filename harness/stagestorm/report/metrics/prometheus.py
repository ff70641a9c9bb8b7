"""Finds and starts a local Prometheus, which scrapes one run."""

import asyncio
import re
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from stagestorm.errors import SetupError
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.ready import shipped
from stagestorm.processes.supervisor import Child, Supervisor, search_path

METRICS_PORT = 9464
"""The default port of /metrics, which the shipped config scrapes."""
HOW_TO_INSTALL = "Install it with your package manager, or put its binary on PATH."

_USUAL_PORT = 9090
_FIRST_SCRAPE_TIMEOUT_S = 60.0
_LAST_SCRAPE_TIMEOUT_S = 5.0
_QUERY_TIMEOUT_S = 2.0
# By default Prometheus deletes what is 15 days old, and a run is worth keeping longer.
_KEEP = "--storage.tsdb.retention.time=100y"
_OPENER = f"""#!/bin/sh
# Serves this run's metrics at the address given, or the usual one. It scrapes nothing.
exec prometheus --config.file=/dev/null --storage.tsdb.path="$(dirname "$0")/data" \\
    {_KEEP} --web.listen-address="${{1:-{LOOPBACK}:{_USUAL_PORT}}}"
"""


def find_prometheus() -> str | None:
    return shutil.which("prometheus", path=search_path())


def prometheus_version(binary: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run([binary, "--version"], capture_output=True, timeout=10)
        if found := re.search(rb"version (\d[\w.+-]*)", said.stdout + said.stderr):
            return found[1].decode()
    return "unknown"


def write_config(folder: Path, metrics_port: int) -> Path:
    """Copies the shipped config and rules into `folder`, aimed at this port."""
    copy_shipped("prometheus", folder)
    config = folder / "prometheus.yml"
    usual, wanted = (f"{LOOPBACK}:{port}" for port in (METRICS_PORT, metrics_port))
    config.write_text(config.read_text().replace(usual, wanted))
    return config


def copy_shipped(part: str, folder: Path) -> None:
    """Copies no permissions, as an installed package may be read-only and the copy must not be."""
    top = shipped("grafana") / part
    for source in top.rglob("*"):
        if source.is_file():
            copy = folder / source.relative_to(top)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


@dataclass(frozen=True)
class Prometheus:
    process: Child
    url: str
    opener: Path
    """A script that serves its data again."""

    async def until_first_scrape(self) -> None:
        """Raises SetupError."""
        await self.process.until_ready(lambda: self._has("up == 1"), _FIRST_SCRAPE_TIMEOUT_S)

    async def until_last_scrape(self) -> None:
        """Waits until it has stored the final totals. Raises SetupError."""
        stored = "last_over_time(stagestorm_run_complete[5m]) == 1"
        await self.process.until_ready(lambda: self._has(stored), _LAST_SCRAPE_TIMEOUT_S)

    async def _has(self, query: str) -> bool:
        # Asking fifty times a second would take CPU from a target that is starting.
        await asyncio.sleep(0.1)
        timeout = aiohttp.ClientTimeout(_QUERY_TIMEOUT_S)
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, KeyError):
            url, params = f"{self.url}/api/v1/query", {"query": query}
            async with aiohttp.request("GET", url, params=params, timeout=timeout) as response:
                return bool((await response.json())["data"]["result"])
        return False


@asynccontextmanager
async def start_prometheus(
    supervisor: Supervisor, binary: str, folder: Path, metrics_port: int
) -> AsyncIterator[Prometheus]:
    """Yields before the first scrape, which takes about six seconds. Its files go in `folder`."""
    try:
        config, data = write_config(folder, metrics_port), folder / "data"
        (opener := folder / "open.sh").write_text(_OPENER)
    except OSError as error:
        raise SetupError(f"Prometheus's config cannot be written: {error}") from None
    async with AsyncExitStack() as stack:
        # Prefer the usual port, where Grafana looks. The UDP socket stops another run from choosing
        # it too, as in `Supervisor.reserve_port`.
        try:
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((LOOPBACK, _USUAL_PORT))
            socket.create_server((LOOPBACK, _USUAL_PORT)).close()
            address = f"{LOOPBACK}:{_USUAL_PORT}"
        except OSError:
            address = f"{LOOPBACK}:{supervisor.reserve_port()}"
        command = [
            *(binary, f"--config.file={config}", f"--storage.tsdb.path={data}", _KEEP),
            f"--web.listen-address={address}",
        ]
        started = supervisor.start("local-prometheus", command, grace_s=10, trusted=True)
        yield Prometheus(await stack.enter_async_context(started), f"http://{address}", opener)
