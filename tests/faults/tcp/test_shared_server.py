"""A Toxiproxy that the user already runs."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from faults.sockets import Dependency, is_refused, round_trip_s, running, upstream
from processes import wait_until
from stagestorm.cli.installation import doctor_command
from stagestorm.errors import SetupError
from stagestorm.faults.tcp import servers
from stagestorm.faults.tcp.proxies import tcp_proxies
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.address import Address
from stagestorm.record.fault_problems import DependencyUnused, NoProxyMetrics, ProxyChanged

KILLED_RUN = """
import asyncio, os, sys
from stagestorm.faults.tcp.proxies import tcp_proxies
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import LOOPBACK, Supervisor

async def main(supervisor):
    async with tcp_proxies(supervisor, Address(LOOPBACK, int(sys.argv[1])), [], print) as proxies:
        await proxies.open("db", LOOPBACK, supervisor.reserve_port())
        os.kill(os.getpid(), 9)

with Supervisor() as supervisor:
    asyncio.run(main(supervisor))
"""


@contextmanager
def users_toxiproxy(supervisor, binary, *flags):
    port = supervisor.reserve_port()
    command = [binary, "-host", LOOPBACK, "-port", str(port), *flags]
    with subprocess.Popen(command, env={**os.environ, "LOG_LEVEL": "fatal"}) as process:
        try:
            wait_until(lambda: not is_refused(port))
            yield Address(LOOPBACK, port)
        finally:
            process.kill()


@pytest.fixture
def theirs(supervisor, toxiproxy):
    with users_toxiproxy(supervisor, toxiproxy, "-proxy-metrics") as address:
        yield address


def call(address, method, path, body=None):
    with closing(HTTPConnection(address.host, address.port)) as connection:
        connection.request(method, path, json.dumps(body) if body else None)
        return json.loads(connection.getresponse().read() or "null")


def proxies_on(address):
    return call(address, "GET", "/proxies")


def test_only_our_own_proxies_are_touched_and_they_go_at_the_end(supervisor, theirs):
    for name in ("db", "stagestorm-db"):
        listen, to = (f"{LOOPBACK}:{port}" for port in (0, supervisor.reserve_port()))
        call(theirs, "POST", "/proxies", {"name": name, "listen": listen, "upstream": to})
        call(theirs, "POST", f"/proxies/{name}/toxics", {"type": "timeout"})
    before = proxies_on(theirs)
    with running(supervisor, theirs) as server, Dependency(server, name="db") as db:
        assert (server[0].kind, server[0].process) == ("toxiproxy", None)
        slow = db.inject("latency", delay="50ms")
        with db.connect() as client:
            assert round_trip_s(client) > 0.04
        assert db.check_effect(slow) == []
    assert is_refused(db.port)
    assert proxies_on(theirs) == before


def test_a_cancelled_run_removes_its_proxies(supervisor, theirs):
    async def scenario():
        async with tcp_proxies(supervisor, theirs, [], print) as proxies:
            await proxies.open("db", LOOPBACK, supervisor.reserve_port())
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(scenario())
    assert proxies_on(theirs) == {}


def test_two_runs_share_neither_faults_nor_counts(supervisor, theirs):
    with running(supervisor, theirs) as first, Dependency(first, name="db") as one:
        down = one.inject("disconnect")
        with running(supervisor, theirs) as second, Dependency(second, name="db") as other:
            other.pooled().close()
            assert len(proxies_on(theirs)) == 2
            assert [type(each) for each in one.check_effect(down)] == [DependencyUnused]
        one.lift(down)
        round_trip_s(one.connect())


def test_the_next_run_clears_what_a_killed_one_left(supervisor, theirs):
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, str(theirs.port)])
    assert killed.returncode == -9
    (left,), said = proxies_on(theirs), []
    with running(supervisor, theirs, say=said.append) as server, Dependency(server):
        assert left not in proxies_on(theirs)
    assert said == [f"Removed {left}, which a killed run left on Toxiproxy."]


def test_a_fault_that_someone_else_lifted_is_a_problem(supervisor, theirs):
    with running(supervisor, theirs) as server, Dependency(server) as db:
        silence = db.inject("timeout")
        call(theirs, "POST", "/reset")
        db.pooled().close()
        db.lift(silence)
        assert db.problems == [ProxyChanged(db.name)]


@pytest.mark.parametrize("flags", [[], ["-runtime-metrics"]])
def test_with_no_counts_a_fault_is_untested(supervisor, toxiproxy, flags):
    with (
        users_toxiproxy(supervisor, toxiproxy, *flags) as address,
        running(supervisor, address) as server,
        Dependency(server) as db,
    ):
        slow = db.inject("latency", delay="1ms")
        db.pooled().close()
        expected = DependencyUnused(slow.name, db.name, True) if flags else NoProxyMetrics()
        assert db.check_effect(slow) == [expected]


def test_a_server_whose_ports_are_not_on_this_loopback_is_refused(supervisor, theirs, monkeypatch):
    monkeypatch.setattr(servers, "_is_free", lambda *_: True)
    with (
        running(supervisor, theirs) as (proxies, run),
        pytest.raises(SetupError, match="container"),
    ):
        run(proxies.open("db", LOOPBACK, supervisor.reserve_port()))
    assert proxies_on(theirs) == {}


@pytest.mark.parametrize(
    ("status", "cause"), [(b"200 OK", "is not Toxiproxy"), (b"302 Found", "refused")]
)
def test_another_server_is_refused_and_not_followed(supervisor, status, cause):
    def serve(connection):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.0 %s\r\nLocation: /elsewhere\r\n\r\nhello" % status)

    with (
        upstream(serve) as port,
        pytest.raises(SetupError, match=cause),
        running(supervisor, Address(LOOPBACK, port)),
    ):
        pass


def test_doctor_reports_it(supervisor, toxiproxy, monkeypatch, capsys):
    with users_toxiproxy(supervisor, toxiproxy) as address:
        url = f"http://localhost:{address.port}"
        monkeypatch.setenv("STAGESTORM_TOXIPROXY", url)
        assert doctor_command(install=False) == 0
        report = capsys.readouterr().out
        assert f"running at {url}" in report
        assert "-proxy-metrics" in report
    assert doctor_command(install=False) == 2
    assert "could not be reached" in capsys.readouterr().out
