"""Serves a run's metrics at /metrics on loopback, and starts a local Prometheus if asked to."""

import asyncio
import shlex
import shutil
import socket
import socketserver
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from stagestorm.errors import SetupError
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.loader import LoadedPlan
from stagestorm.processes.supervisor import Supervisor
from stagestorm.report.metrics.catalogue import Gauge, LabelValues
from stagestorm.report.metrics.prometheus import (
    HOW_TO_INSTALL,
    METRICS_PORT,
    Prometheus,
    find_prometheus,
    start_prometheus,
)
from stagestorm.report.metrics.sink import MetricsSink
from stagestorm.report.progress import LiveTotals

MAX_WAIT_S = 17.0
"""The longest wait for the last scrape. It is enough for the common interval of 15s."""
_SLACK_S = 2.0

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SENT_BY_PROMETHEUS = "X-Prometheus-Scrape-Timeout-Seconds"
_ANNOUNCED_WAIT_S = 6.0
# Enough for two scrapes a second apart, so that Ctrl-C does not cost a quick scraper the totals.
_WHEN_INTERRUPTED_S = 4.0


class Scraper(Collector):
    """One connection's view of the metrics.

    `rate` and `increase` count from a series' first sample, so they would miss the burst of errors
    that created the series. So a series that is new to a scraper reads zero once. A connection's
    first scrape is exempt: Prometheus may have reconnected, and would take a zero for a counter
    reset.
    """

    def __init__(self, sink: MetricsSink, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_prometheus = False
        self.has_totals = False
        """Whether its last scrape held the final totals."""
        self._sink = sink
        self._clock = clock
        self._seen: dict[str, set[LabelValues]] = {}
        self._scraped_at: float | None = None
        self._interval_s: float | None = None

    @property
    def max_wait_s(self) -> float:
        """How long to wait for it to scrape the final totals. 0 if its next scrape is too late."""
        if self._scraped_at is None or self._interval_s is None:
            return MAX_WAIT_S
        if self._interval_s <= _SLACK_S:
            return 2 * self._interval_s + _SLACK_S
        wait_s = max(0.0, self._scraped_at + self._interval_s - self._clock()) + _SLACK_S
        return wait_s if wait_s <= MAX_WAIT_S else 0.0

    def collect(self) -> Iterator[Metric]:
        sink, now, final = self._sink, self._clock(), self._sink.final
        if self._scraped_at is not None:
            self._interval_s = now - self._scraped_at
        self._scraped_at = now
        # After the run, a zero costs one more scrape, so only a frequent scraper gets one.
        starts_at_zero = self._interval_s is not None and (
            not final or self._interval_s <= _SLACK_S
        )
        sink.refresh()
        for family in sink.metrics:
            if family is sink.metrics.complete:
                continue
            values, seen = family.values.copy(), self._seen.setdefault(family.name, set())
            new = values.keys() - seen
            seen |= new
            if new and starts_at_zero and self.is_prometheus and not isinstance(family, Gauge):
                values |= dict.fromkeys(new, family.zero)
                final = False
            yield family.metric(sink.run, values)
        yield sink.metrics.complete.metric(sink.run, {(): final})
        self.has_totals = final


class MetricsServer(socketserver.ThreadingTCPServer):
    """It is not an HTTPServer, because that looks up its own address in DNS when it binds."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, sink: MetricsSink, port: int) -> None:
        self.sink = sink
        self.connections: set[socket.socket] = set()
        self.awaiting_totals: set[Scraper] = set()
        """Each Prometheus that is connected, and has not been sent the final totals."""
        super().__init__((LOOPBACK, port), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://{LOOPBACK}:{self.port}/metrics"

    async def until_totals_are_scraped(
        self, say: Callable[[str], None], interrupted: asyncio.Event
    ) -> None:
        """Returns at once if no Prometheus is scraping, and soon if the run is `interrupted`."""
        began_at = time.monotonic()
        waits_s = {scraper: scraper.max_wait_s for scraper in self.awaiting_totals.copy()}

        def longest_s() -> float:
            wait_s = max(
                (waits_s[scraper] for scraper in waits_s if scraper in self.awaiting_totals),
                default=0,
            )
            return min(wait_s, _WHEN_INTERRUPTED_S) if interrupted.is_set() else wait_s

        if (wait_s := longest_s()) > _ANNOUNCED_WAIT_S:
            say(f"Waiting up to {wait_s:.0f}s for Prometheus to scrape the final totals…")
        while time.monotonic() < began_at + longest_s():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if self.awaiting_totals & waits_s.keys():
            say("A Prometheus has missed the final totals. Have it scrape every second.")

    def handle_error(self, *_: object) -> None:
        """A scraper that disconnects must not print a traceback over the run's progress."""

    def server_close(self) -> None:
        """A connection left open would go on serving this run to a scraper of the next."""
        super().server_close()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    """Handles one connection. Prometheus keeps its connection between scrapes."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MetricsServer

    def handle(self) -> None:
        self._scraper = Scraper(self.server.sink)
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)
            self.server.awaiting_totals.discard(self._scraper)

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")
            return
        scraper = self._scraper
        scraper.is_prometheus = _SENT_BY_PROMETHEUS in self.headers
        if scraper.is_prometheus:
            self.server.awaiting_totals.add(scraper)
        body = generate_latest(scraper)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if scraper.has_totals:
            self.server.awaiting_totals.discard(scraper)

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def serve_metrics(sink: MetricsSink, port: int | None) -> Iterator[MetricsServer]:
    """With no `port`, it uses the default port, or any free one if that is taken."""
    try:
        server = MetricsServer(sink, METRICS_PORT if port is None else port)
    except (OSError, OverflowError) as error:
        if port is not None:
            raise SetupError(f"/metrics cannot be served on port {port}: {error}") from None
        server = MetricsServer(sink, 0)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@dataclass(frozen=True)
class Exporter:
    url: str
    sink: MetricsSink
    _server: MetricsServer
    _prometheus: Prometheus | None
    _say: Callable[[str], None]

    async def before_load(self) -> None:
        """Call it after set-up. The load starts when it returns. Raises SetupError."""
        if self._prometheus:
            await self._prometheus.until_first_scrape()
            self._say(f"Prometheus is at {self._prometheus.url}")

    async def after_load(self, interrupted: asyncio.Event | None = None) -> None:
        """Call it after the last row. The server closes soon after it returns."""
        self.sink.finish()
        await self._server.until_totals_are_scraped(self._say, interrupted or asyncio.Event())
        if self._prometheus:
            try:
                await self._prometheus.until_last_scrape()
            except SetupError:
                # No verdict depends on Prometheus, so this is only a warning.
                log = self._prometheus.process.log.name
                self._say(f"Prometheus has not stored the final totals. See logs/{log}.")
            opener = shlex.quote(str(self._prometheus.opener))
            self._say(f"To open Prometheus's data again: sh {opener}")


@asynccontextmanager
async def exporting(
    supervisor: Supervisor,
    loaded: LoadedPlan,
    live: LiveTotals,
    folder: Path,
    port: int | None,
    prometheus: bool,
    say: Callable[[str], None],
) -> AsyncIterator[Exporter]:
    sink = MetricsSink(loaded.plan, live, _run_name(folder), loaded.draft.secrets)
    async with AsyncExitStack() as stack:
        server, started = stack.enter_context(serve_metrics(sink, port)), None
        if prometheus and (binary := find_prometheus()):
            kept = folder / "prometheus"
            # A run that never starts leaves its folder as it found it.
            stack.callback(lambda: None if live.origin_at else shutil.rmtree(kept, True))
            starting = start_prometheus(supervisor, binary, kept, server.port)
            started = await stack.enter_async_context(starting)
        elif prometheus:
            say(f"Warning: Prometheus was not found, so the run goes without. {HOW_TO_INSTALL}")
        if port is None and server.port != METRICS_PORT and not started:
            say(f"Port {METRICS_PORT} is in use, so a Prometheus that scrapes it misses this run.")
        yield Exporter(server.url, sink, server, started, say)


def _run_name(folder: Path) -> str:
    return folder.resolve().name
