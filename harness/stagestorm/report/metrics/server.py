"""Serves a run's metrics at /metrics, on loopback."""

import asyncio
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from prometheus_client import generate_latest

from stagestorm.errors import SetupError
from stagestorm.processes.supervisor import LOOPBACK
from stagestorm.report.metrics.scrapers import Scraper
from stagestorm.report.metrics.tally import Tally
from stagestorm.report.prometheus import METRICS_PORT

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SENT_BY_PROMETHEUS = "X-Prometheus-Scrape-Timeout-Seconds"
_WORTH_SAYING_S = 6.0
# Enough for two scrapes a second apart, so that Ctrl-C does not cost a quick scraper the totals.
_WHEN_INTERRUPTED_S = 4.0


class Endpoint(socketserver.ThreadingTCPServer):
    """Not an HTTPServer, which looks up its own address in DNS when it binds."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, tally: Tally, port: int) -> None:
        self.tally = tally
        self.connections: set[socket.socket] = set()
        self.owed: set[Scraper] = set()
        """Each Prometheus that is connected, and has not been sent the final totals."""
        super().__init__((LOOPBACK, port), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://{LOOPBACK}:{self.port}/metrics"

    async def until_totals_are_scraped(
        self, say: Callable[[str], None], interrupted: asyncio.Event
    ) -> None:
        """Returns at once if no Prometheus is scraping, and soon if the run is `interrupted`."""
        began_at = time.monotonic()
        waits_s = {scraper: scraper.patience_s for scraper in self.owed.copy()}

        def longest_s() -> float:
            wait_s = max(
                (waits_s[scraper] for scraper in waits_s if scraper in self.owed), default=0
            )
            return min(wait_s, _WHEN_INTERRUPTED_S) if interrupted.is_set() else wait_s

        if (wait_s := longest_s()) > _WORTH_SAYING_S:
            say(f"Waiting up to {wait_s:.0f}s for Prometheus to scrape the final totals…")
        while time.monotonic() < began_at + longest_s():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if self.owed & waits_s.keys():
            say("A Prometheus has missed the final totals. Have it scrape every second.")

    def handle_error(self, *_: object) -> None:
        """A scraper that hangs up is no reason to print a traceback over the run's progress."""

    def server_close(self) -> None:
        """A connection left open would go on serving this run to a scraper of the next."""
        super().server_close()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    """One for each connection, which Prometheus keeps from scrape to scrape."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Endpoint

    def handle(self) -> None:
        self._scraper = Scraper(self.server.tally)
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)
            self.server.owed.discard(self._scraper)

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")
            return
        scraper = self._scraper
        scraper.is_prometheus = _SENT_BY_PROMETHEUS in self.headers
        if scraper.is_prometheus:
            self.server.owed.add(scraper)
        body = generate_latest(scraper)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if scraper.has_totals:
            self.server.owed.discard(scraper)

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def serve_metrics(tally: Tally, port: int | None) -> Iterator[Endpoint]:
    """With no `port`, it takes the default one or, if that is in use, any."""
    try:
        endpoint = Endpoint(tally, METRICS_PORT if port is None else port)
    except (OSError, OverflowError) as error:
        if port is not None:
            raise SetupError(f"/metrics cannot be served on port {port}: {error}") from None
        endpoint = Endpoint(tally, 0)
    with endpoint:
        threading.Thread(target=endpoint.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield endpoint
        finally:
            endpoint.shutdown()
