"""A run's /metrics endpoint, and the Prometheus that scrapes it."""

import asyncio
import shlex
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from stagestorm.errors import SetupError
from stagestorm.plan.loader import LoadedPlan
from stagestorm.processes.supervisor import Supervisor
from stagestorm.report.live import Live
from stagestorm.report.metrics.server import Endpoint, serve_metrics
from stagestorm.report.metrics.tally import Tally
from stagestorm.report.prometheus import (
    HOW_TO_INSTALL,
    METRICS_PORT,
    Prometheus,
    find_prometheus,
    start_prometheus,
)


@dataclass(frozen=True)
class Exporter:
    url: str
    sink: Tally
    _endpoint: Endpoint
    _prometheus: Prometheus | None
    _say: Callable[[str], None]

    async def before_load(self) -> None:
        """All is set up, and the load starts when this returns. Raises SetupError."""
        if self._prometheus:
            await self._prometheus.until_first_scrape()
            self._say(f"Prometheus is at {self._prometheus.url}")

    async def after_load(self, interrupted: asyncio.Event | None = None) -> None:
        """Every row is in, and the endpoint closes soon after this returns."""
        self.sink.finish()
        await self._endpoint.until_totals_are_scraped(self._say, interrupted or asyncio.Event())
        if self._prometheus:
            try:
                await self._prometheus.until_last_scrape()
            except SetupError:
                # No verdict rests on it, so the run is none the worse.
                log = self._prometheus.process.log.name
                self._say(f"Prometheus has not stored the final totals. See logs/{log}.")
            opener = shlex.quote(str(self._prometheus.opener))
            self._say(f"To open Prometheus's data again: sh {opener}")


@asynccontextmanager
async def exporting(
    supervisor: Supervisor,
    loaded: LoadedPlan,
    live: Live,
    folder: Path,
    port: int | None,
    prometheus: bool,
    say: Callable[[str], None],
) -> AsyncIterator[Exporter]:
    tally = Tally(loaded.plan, live, _name_of(folder), loaded.draft.secrets)
    async with AsyncExitStack() as stack:
        endpoint, started = stack.enter_context(serve_metrics(tally, port)), None
        if prometheus and (binary := find_prometheus()):
            kept = folder / "prometheus"
            # A run that never starts leaves its folder as it found it.
            stack.callback(lambda: None if live.origin_at else shutil.rmtree(kept, True))
            starting = start_prometheus(supervisor, binary, kept, endpoint.port)
            started = await stack.enter_async_context(starting)
        elif prometheus:
            say(f"Warning: Prometheus was not found, so the run goes without. {HOW_TO_INSTALL}")
        if port is None and endpoint.port != METRICS_PORT and not started:
            say(f"Port {METRICS_PORT} is in use, so a Prometheus that scrapes it misses this run.")
        yield Exporter(endpoint.url, tally, endpoint, started, say)


def _name_of(folder: Path) -> str:
    return folder.resolve().name
