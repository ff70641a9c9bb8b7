"""Starting, reaching and ending the proxy server."""

import asyncio
import os
import signal
import socket
import time

import psutil
import pytest

from faults.sockets import (
    PATIENCE_S,
    Dependency,
    fault,
    is_closed,
    is_refused,
    round_trip_s,
    running,
)
from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.faults.tcp import api, servers
from stagestorm.faults.tcp import proxies as tcp
from stagestorm.faults.tcp.proxies import tcp_proxies
from stagestorm.faults.tcp.toxics import LATENCY, ProxyState, Setting, Toxic
from stagestorm.hosts import LOOPBACK


def test_it_says_its_kind_and_listens_on_loopback_only(server, binary, db):
    proxies, _ = server
    assert proxies.kind == ("toxiproxy" if binary else "embedded")
    sockets = psutil.Process(proxies.process.pid).net_connections()
    assert {connection.laddr.ip for connection in sockets} == {LOOPBACK}


def test_two_servers_do_not_mix_and_one_leaves_nothing_behind(server, supervisor, binary, db):
    with running(supervisor, binary) as second, Dependency(second, name=db.name) as twin:
        pooled = twin.pooled().dup()
        twin.inject("timeout")
        round_trip_s(db.connect())
    with pooled:
        assert is_closed(pooled)
    assert is_refused(twin.port)
    assert not psutil.pid_exists(second[0].process.pid)
    db.inject("disconnect")
    assert is_refused(db.port)


def test_a_proxy_in_the_environment_does_not_divert_the_api(db, supervisor, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{LOOPBACK}:{supervisor.reserve_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    db.inject("disconnect")
    assert is_refused(db.port)


def test_a_port_taken_during_a_disconnect_fails_the_lift_until_it_is_free(db):
    down = db.inject("disconnect")
    with (
        socket.create_server((LOOPBACK, db.port)),
        pytest.raises(FaultError, match="already in use") as failure,
    ):
        db.lift(down)
    assert (failure.value.reason.action, failure.value.reason.fault) == ("lift", down.name)
    db.lift(down)
    round_trip_s(db.connect())


def test_a_frozen_or_dead_server_is_an_error_and_never_blocks(supervisor, binary, monkeypatch):
    async def scenario():
        async with tcp_proxies(supervisor, binary, [], print) as proxies:
            await proxies.open("db", LOOPBACK, supervisor.reserve_port())
            monkeypatch.setattr(api, "_DEADLINE_S", 0.2)
            os.kill(proxies.process.pid, signal.SIGSTOP)
            injecting = asyncio.create_task(proxies.inject(fault("timeout")))
            await asyncio.sleep(0)
            assert not injecting.done()
            with pytest.raises(FaultError, match=r"did not answer within 0\.2s"):
                await injecting
            os.kill(proxies.process.pid, signal.SIGKILL)
            await asyncio.to_thread(wait_until, lambda: not proxies.process.running)
            with pytest.raises(FaultError, match="was killed") as failure:
                await proxies.bytes_carried("db")
            assert failure.value.reason.action == "count"

    asyncio.run(scenario())


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_stranger_on_the_api_port_is_never_called(supervisor, toxiproxy, monkeypatch):
    monkeypatch.setattr(servers, "_START_TIMEOUT_S", 0.3)
    with socket.create_server((LOOPBACK, 0)) as stranger:
        monkeypatch.setattr(supervisor, "reserve_port", lambda: stranger.getsockname()[1])
        with pytest.raises(SetupError, match="was not ready"), running(supervisor, toxiproxy):
            pass
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_a_program_that_exits_is_a_setup_error_with_its_output(supervisor, tmp_path):
    program = tmp_path / "old-toxiproxy"
    program.write_text("#!/bin/sh\necho no such flag; exit 2\n")
    program.chmod(0o755)
    with (
        pytest.raises(SetupError, match=r"(?s)exited with code 2.*no such flag"),
        running(supervisor, program),
    ):
        pass


def test_a_toxic_that_would_do_nothing_is_an_error(server, db, monkeypatch):
    proxies, _ = server
    if proxies.kind == "toxiproxy":
        toxics, cause = {LATENCY: Setting({"latancy": 5})}, "reads back differently"
    else:
        toxics = {Toxic("narrow", "bandwidth"): Setting({"rate": 5})}
        cause = "needs the real Toxiproxy"
    monkeypatch.setattr(tcp, "state_under", lambda *_: ProxyState(toxics=toxics))
    with pytest.raises(FaultError, match=cause):
        db.inject("timeout")
