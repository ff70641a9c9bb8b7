"""Only the run can control a proxy server that it started."""

import errno
from contextlib import ExitStack

import psutil
import pytest

from faults.sockets import Dependency, connect, is_refused, round_trip_s, running
from stagestorm.errors import SetupError
from stagestorm.faults.tcp import servers
from stagestorm.hosts import LOOPBACK
from stagestorm.record.fault_problems import ProxyTakenOver
from strangers import fetch, needs_a_stranger
from watching import get


def api_port(pid):
    command = psutil.Process(pid).cmdline()
    return int(command[command.index("-port") + 1])


def post(port, path, body):
    with connect(port) as client:
        client.sendall(
            f"POST {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        with client.makefile("rb") as reply:
            assert reply.read().split()[1] in (b"200", b"201")


def forbidden(*_):
    raise OSError(errno.EPERM, "as in a container")


@needs_a_stranger
@pytest.mark.parametrize("locked", [True, False], ids=["locked", "control"])
def test_another_user_cannot_connect_from_any_address(supervisor, toxiproxy, monkeypatch, locked):
    if not locked:
        monkeypatch.setattr(servers, "lock_port", forbidden)
    with running(supervisor, toxiproxy) as server, Dependency(server) as db:
        url = f"http://{LOOPBACK}:{api_port(server[0].process.pid)}/proxies"
        for source in (LOOPBACK, "127.0.0.2"):
            assert (db.name in fetch(url, "--interface", source)) != locked
        round_trip_s(db.connect())
        db.inject("disconnect")
        assert is_refused(db.port)


def test_the_embedded_proxy_has_no_port_but_its_dependencies(supervisor):
    with running(supervisor, None) as server, Dependency(server) as db:
        sockets = psutil.Process(server[0].process.pid).net_connections()
        assert [each.laddr.port for each in sockets] == [db.port]


@pytest.mark.parametrize("deed", ["stays connected", "makes a proxy"])
def test_a_server_that_was_used_before_its_lock_is_refused(
    supervisor, toxiproxy, monkeypatch, deed
):
    def too_late(pid, descriptor, lock=servers.lock_port):
        if deed == "stays connected":
            held.enter_context(connect(api_port(pid)))
        else:
            proxy = '{"name": "x", "listen": "127.0.0.1:0", "upstream": "127.0.0.1:1"}'
            post(api_port(pid), "/proxies", proxy)
        return lock(pid, descriptor)

    monkeypatch.setattr(servers, "lock_port", too_late)
    monkeypatch.setattr(servers, "_CLOSE_POLLS", 10)
    with (
        ExitStack() as held,
        pytest.raises(SetupError, match="used Toxiproxy's API as it started"),
        running(supervisor, toxiproxy),
    ):
        pass


@pytest.mark.parametrize("deed", ["redirects a proxy", "makes a proxy"])
def test_a_server_with_no_lock_is_killed_once_it_has_a_route_that_is_not_ours(
    supervisor, toxiproxy, monkeypatch, deed
):
    monkeypatch.setattr(servers, "lock_port", forbidden)
    monkeypatch.setattr(servers, "_CHECK_EVERY_S", 0.01)
    with running(supervisor, toxiproxy) as server, Dependency(server) as db:
        proxies, run = server
        port = api_port(proxies.process.pid)
        down = db.inject("disconnect")
        db.pass_time(0.1)
        db.lift(down)
        db.pass_time(0.1)
        assert (db.problems, proxies.process.running) == ([], True)
        assert db.name in get(f"http://{LOOPBACK}:{port}/proxies")

        route = '"listen": "127.0.0.1:0", "upstream": "127.0.0.1:1"'
        if deed == "makes a proxy":
            post(port, "/proxies", f'{{"name": "x", {route}}}')
        else:
            post(port, f"/proxies/to-{db.name}", '{"upstream": "127.0.0.1:1"}')
        assert run(proxies.process.wait(60))
        assert db.problems == [ProxyTakenOver()]
        assert is_refused(db.port)
