"""Network namespaces that stand for machines. They need root.

They are joined to each other and to nothing else, so no packet can leave.

    with two_machines() as (here, there), there.serving() as server:
        here.run("curl", f"http://{there.host}:{server.port}/")
        assert (server.accepted, server.requests) == (1, ["/"])
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from processes import wait_until


def require_namespaces():
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("Making network namespaces needs Linux, root and iproute2.")


class Namespace:
    def __init__(self, number, *more_namespaces):
        """`more_namespaces` are options of `unshare`."""
        self.host = f"10.213.0.{number + 1}"
        self.host6 = f"fd00:213::{number + 1}"
        self.env = {}
        """What a process on this machine should add to its environment."""
        holder = ["sh", "-c", "ip link set lo up && echo $$ && exec sleep 3600 > /dev/null"]
        self._unshare = subprocess.Popen(
            ["unshare", "--net", *more_namespaces, "--fork", *holder],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        with self._unshare.stdout as output:
            self.pid = int(output.readline())
        # Held open, or Linux could give its number to another test's namespace while it is in use.
        self._held = Path(f"/proc/{self.pid}/ns/net").open("rb")  # noqa: SIM115
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        assert self._network != Path("/proc/self/ns/net").readlink()
        self.prefix = ["nsenter", "--target", str(self.pid), "--net"]
        """Put before a command, it runs that on this machine."""

    def prefix_with_hosts(self, hosts_file):
        """As `prefix`, and the command sees that file as `/etc/hosts`."""
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        return [*self.prefix, "unshare", "--mount", "sh", "-c", script, str(hosts_file)]

    def run(self, *command, env=None):
        # In a session of its own, each machine's Ray gets its own share of a busy CPU.
        done = subprocess.run(
            [*self.prefix, *command],
            env={**os.environ, **self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=180,
            start_new_session=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def entered(self):
        """Moves this thread there. The sockets, threads and processes that it makes stay there."""
        with Path("/proc/thread-self/ns/net").open("rb") as home:
            with Path(f"/proc/{self.pid}/ns/net").open("rb") as network:
                _enter(network)
            try:
                yield
            finally:
                _enter(home)

    @contextmanager
    def serving(self, port=0, *, http=True):
        """On all of this machine's addresses. Without `http`, it closes each connection at once."""
        with self.entered():
            server = CountingServer(port, http)
        with serving(server):
            yield server

    def processes(self):
        """All that runs in its network namespace, and so was started by the test."""
        found = []
        for process in () if self._held.closed else psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._network:
                    found.append(process)
        return [process for process in found if process.pid != os.getpid()]

    def unplug(self):
        self.run("ip", "link", "set", "wire", "down")

    def power_off(self):
        def all_gone():
            for process in (found := self.processes()):
                with suppress(psutil.Error):
                    process.kill()
            return not found

        wait_until(all_gone)
        self._held.close()
        self._unshare.wait()


def _enter(network):
    assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0


class CountingServer(ThreadingHTTPServer):
    """Answers every GET and POST with `{"ok": true}`."""

    address_family = socket.AF_INET6
    request_queue_size = 1024

    def __init__(self, port, http, host="::"):
        self.accepted = 0
        self.requests = []
        """The path of each."""
        self._http = http
        super().__init__((host, port), _Handler)

    def server_bind(self):
        """`HTTPServer`'s own would look the machine's name up."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.port = self.socket.getsockname()[1]

    def verify_request(self, request, client_address):
        self.accepted += 1
        return self._http

    def handle_error(self, request, client_address):
        """A client may be killed at any moment."""


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body := b'{"ok": true}')))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def two_machines():
    """Gives `here` and `there`, joined by a wire. All that they run is ended on exit."""
    require_namespaces()
    with ExitStack() as stack:
        machines = []
        for number in range(2):
            machines.append(machine := Namespace(number))
            stack.callback(machine.power_off)
        here, there = machines
        peer = ["peer", "name", "wire", "netns", str(there.pid)]
        here.run("ip", "link", "add", "wire", "type", "veth", *peer)
        script = (
            'ip address add "$0"/24 dev wire && ip address add "$1"/64 dev wire nodad'
            " && ip link set wire up"
        )
        for machine in machines:
            machine.run("sh", "-c", script, machine.host, machine.host6)
        for machine in machines:
            # Asking makes Linux notice the carrier. Otherwise IPv6 may wait a second for that.
            machine.run("ip", "link", "show", "wire")
        yield here, there
