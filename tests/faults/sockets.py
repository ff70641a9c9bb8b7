"""Real sockets on both sides of a proxy, all driven from plain blocking code."""

import asyncio
import itertools
import socket
import socketserver
import threading
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress

from stagestorm.faults.tcp.proxies import tcp_proxies
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.fault import fault_class

PATIENCE_S = 10
_numbers = itertools.count()


def fault(kind, /, dependency="db", **keys):
    name = f"{kind}-{next(_numbers)}"
    data = {"name": name, "type": kind, "dependency": dependency, "start": "0s", "duration": "1s"}
    return fault_class(kind).model_validate(data | keys)


def echo(connection):
    while data := connection.recv(65536):
        connection.sendall(data)


@contextmanager
def upstream(serve=echo, host=LOOPBACK):
    """A server that calls `serve` for each connection. Yields its port."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                serve(self.request)

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        daemon_threads = True
        request_queue_size = socket.SOMAXCONN

    with Server((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def connect(port):
    return socket.create_connection((LOOPBACK, port), timeout=PATIENCE_S)


def round_trip_s(client):
    started = time.monotonic()
    client.sendall(b"ping")
    assert client.recv(4) == b"ping"
    return time.monotonic() - started


def is_closed(client):
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True


def is_reset(client):
    try:
        client.recv(1)
    except ConnectionResetError:
        return True
    return False


def read_to_the_end(client):
    with client.makefile("rb") as replies:
        return replies.read()


def is_silent(client):
    """Open, but with nothing to read for a while."""
    client.settimeout(0.15)
    try:
        client.recv(1)
    except TimeoutError:
        return True
    finally:
        client.settimeout(PATIENCE_S)
    return False


def is_refused(port):
    try:
        connect(port).close()
    except ConnectionRefusedError:
        return True
    return False


@contextmanager
def running(supervisor, toxiproxy, planned=(), say=print):
    """`tcp_proxies`, and a function that runs one of its calls to the end."""
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        starting = tcp_proxies(supervisor, toxiproxy, planned, say)
        proxies = runner.run(stack.enter_async_context(starting))
        try:
            yield proxies, runner.run
        finally:
            runner.run(stack.aclose())


class Dependency(ExitStack):
    """A new dependency behind a running proxy. Its server and clients close on exit."""

    def __init__(self, server, serve=echo, host=LOOPBACK, name=None):
        super().__init__()
        self._proxies, self._run = server
        self.name = name or f"db-{next(_numbers)}"
        port = self.enter_context(upstream(serve, host))
        self.port = self._run(self._proxies.open(self.name, host, port))

    def connect(self):
        return self.enter_context(connect(self.port))

    def pooled(self):
        """A connection that has already been used."""
        client = self.connect()
        round_trip_s(client)
        return client

    def inject(self, kind, **keys):
        injected = fault(kind, self.name, **keys)
        self._run(self._proxies.inject(injected))
        return injected

    def pass_time(self, seconds):
        """With the event loop running, as it is in a run."""
        self._run(asyncio.sleep(seconds))

    def lift(self, injected):
        self._run(self._proxies.lift(injected))

    @property
    def problems(self):
        return self._proxies.problems

    def check_effect(self, injected):
        return self._run(self._proxies.check_effect(injected))

    def bytes_carried(self):
        return self._run(self._proxies.bytes_carried(self.name))
