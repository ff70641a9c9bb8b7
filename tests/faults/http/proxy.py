"""A real proxy process, between servers on threads and plain blocking clients."""

import asyncio
import http.client
import itertools
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager

from faults.sockets import PATIENCE_S, connect, fault, upstream
from stagestorm.faults.http.proxies import http_proxies
from stagestorm.hosts import LOOPBACK
from stagestorm.masking import Secrets
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import Supervisor

SECRET = "hunter2-hunter2"
JSON = b'{"id": "a", "n": 1, "hits": [1, 2], "ids": [["x"]], "more": {"text": "hello"}}'
_numbers = itertools.count()


def reply(body=JSON, headers=b"Content-Type: application/json\r\n", status=b"200 OK"):
    return b"HTTP/1.1 %s\r\n%sContent-Length: %d\r\n\r\n%s" % (status, headers, len(body), body)


def read_until(connection, ending):
    data = b""
    while not data.endswith(ending) and (more := connection.recv(1)):
        data += more
    return data


def answering(answer, seen=None):
    """Serves a connection: the same bytes for each request."""

    def serve(connection):
        with connection.makefile("rb") as stream:
            while line := stream.readline():
                headers = http.client.parse_headers(stream)
                body = stream.read(int(headers.get("Content-Length", 0)))
                if seen is not None:
                    seen.append((line, headers, body))
                connection.sendall(answer)

    return serve


@contextmanager
def running(seed=7):
    with Supervisor() as supervisor, asyncio.Runner() as runner:
        stack = AsyncExitStack()
        starting = http_proxies(supervisor, seed, Secrets([SECRET]))
        proxies, rows = runner.run(stack.enter_async_context(starting)), []
        proxies.listen(rows.extend)
        try:
            yield proxies, runner.run, rows
        finally:
            runner.run(stack.aclose())


class Api(ExitStack):
    """A new dependency behind a running proxy."""

    def __init__(self, proxy, serve=None, origin=f"http://{LOOPBACK}", port=None, **options):
        super().__init__()
        self.proxies, self.run, self._rows = proxy
        self.name, self.seen = f"api-{next(_numbers)}", []
        self.server_port = port or self.enter_context(
            upstream(serve or answering(reply(), self.seen))
        )
        address = Address.parse(f"{origin}:{self.server_port}")
        self.port = self.run(self.proxies.open(self.name, address, **options))
        self.client = http.client.HTTPConnection(LOOPBACK, self.port, timeout=PATIENCE_S)
        self.enter_context(closing(self.client))

    def connect(self):
        return self.enter_context(connect(self.port))

    def call(self, path="/", body=None, **headers):
        self.client.request("POST" if body else "GET", path, body, headers)
        with self.client.getresponse() as response:
            response.body = response.read()
        return response

    def statuses(self, count, *args):
        return [self.call(*args).status for _ in range(count)]

    def inject(self, kind, **keys):
        injected = fault(kind, self.name, **keys)
        self.run(self.proxies.inject(injected))
        self.callback(self.lift, injected)
        return injected

    def lift(self, injected):
        self.run(self.proxies.lift(injected))

    def check_effect(self, injected):
        self.lift(injected)
        return self.run(self.proxies.check_effect(injected))

    def rows(self, count):
        for _ in range(PATIENCE_S * 100):
            if len(rows := [row for row in self._rows if row.dependency == self.name]) >= count:
                break
            # The proxy sends a report with each lift.
            self.lift(self.inject("http_status", status=500, path="/never"))
            self.run(asyncio.sleep(0.01))
        return rows
