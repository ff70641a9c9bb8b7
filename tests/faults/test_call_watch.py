"""A TCP fault has tested something only if a call met it while it was active."""

import socket
import struct
import sys
import time
from contextlib import suppress

import pytest

from faults.sockets import Dependency, is_refused, round_trip_s
from stagestorm.faults import call_watch
from stagestorm.hosts import LOOPBACK
from stagestorm.processes.sock_diag import Closings
from stagestorm.record.fault_problems import CallsUnseen, NoCall

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sock_diag is Linux's")

KINDS = {
    "latency": {"delay": "5ms"},
    "timeout": {},
    "disconnect": {},
    "reset": {},
    "bandwidth": {"rate": "64KB/s"},
    "slow_close": {"delay": "5ms"},
    "slice": {"size": "2B"},
    "cut": {"after": "2B"},
}


every_fault = pytest.mark.parametrize(
    ("binary", "kind"),
    [
        *(("toxiproxy", kind) for kind in KINDS),
        *(("embedded", kind) for kind in ("latency", "timeout", "disconnect")),
    ],
    indirect=["binary"],
    scope="module",
)


@pytest.fixture
def inject(db, kind):
    return lambda: db.inject(kind, **KINDS[kind])


@pytest.fixture
def alone(monkeypatch):
    """Ignores other programs' blocking connects, which would rightly leave the result open."""
    monkeypatch.setattr(call_watch, "Closings", lambda ports: Closings({*ports} - {0}))


def call(client):
    client.settimeout(0.05)
    with client, suppress(OSError):
        client.sendall(b"ping")
        client.recv(4)


def untested(db, fault, *clients):
    """The kernel tells of a closed socket a moment later."""
    db.pass_time(0.05)
    db.lift(fault)
    for client in clients:
        client.close()
    return [type(reason) for reason in db.check_effect(fault)]


def refuse_a_blocking_connect(port):
    with socket.socket() as client, pytest.raises(ConnectionRefusedError):
        client.connect((LOOPBACK, port))


@every_fault
def test_connections_that_sit_in_a_pool_or_leave_it_are_no_calls(db, inject, supervisor, alone):
    kept, expired = db.pooled(), db.pooled()
    time.sleep(0.3)
    fault = inject()
    expired.close()
    assert is_refused(supervisor.reserve_port())
    time.sleep(0.05)
    db.lift(fault)
    db.pooled().close()
    assert untested(db, fault, kept) == [NoCall]


@pytest.mark.parametrize("kind", ["latency", "disconnect"])
def test_a_burst_of_connections_to_another_port_does_not_leave_the_result_open(db, inject, alone):
    kept = db.pooled()
    time.sleep(0.3)
    fault = inject()
    with socket.create_server((LOOPBACK, 0)) as other:
        for _ in range(1000):
            with socket.create_connection(other.getsockname()) as client, other.accept()[0]:
                # A reset leaves nothing in the machine's table of sockets.
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert untested(db, fault, kept) == [NoCall]


@every_fault
def test_a_call_on_a_pooled_connection_meets_it(db, inject):
    client = db.pooled()
    fault = inject()
    call(client)
    assert untested(db, fault, client) == []


@every_fault
def test_a_call_on_a_connection_that_is_soon_gone_or_refused_meets_it(db, inject):
    db.pooled().close()
    fault = inject()
    with suppress(OSError), db.connect() as client:
        call(client)
    assert untested(db, fault) == []


@pytest.mark.parametrize(("refill_s", "reasons"), [(60, [CallsUnseen]), (0, [])])
def test_an_idle_pool_that_connects_at_once_may_only_be_refilling_itself(
    db, monkeypatch, alone, refill_s, reasons
):
    monkeypatch.setattr(call_watch, "_IDLE_S", 0.02)
    monkeypatch.setattr(call_watch, "_REFILL_S", refill_s)
    idle = db.pooled()
    time.sleep(0.05)
    fault = db.inject("disconnect")
    assert is_refused(db.port)
    assert untested(db, fault, idle) == reasons


def test_each_fault_needs_a_call_of_its_own(server, db, alone):
    with Dependency(server) as cached:
        cached.pooled().close()
        db.pooled().close()
        time.sleep(0.3)
        hidden, met = cached.inject("disconnect"), db.inject("disconnect")
        assert is_refused(db.port)
        assert (untested(cached, hidden), untested(db, met)) == ([NoCall], [])
        assert untested(db, db.inject("latency", delay="5ms")) != []


def test_a_blocking_connect_is_traced_to_the_port_that_refused_it(db):
    db.pooled().close()
    fault = db.inject("disconnect")
    # The kernel draws its starting ports anew every ten seconds, which may spoil one try.
    for _ in range(2):
        refuse_a_blocking_connect(db.port)
        db.pass_time(0.05)
    assert untested(db, fault) == []


def test_a_blocking_connect_that_another_port_refused_is_no_call(db, supervisor):
    def check_effect():
        fault = db.inject("disconnect")
        refuse_a_blocking_connect(supervisor.reserve_port())
        return untested(db, fault)

    db.pooled().close()
    # By chance, one unrelated port in some hundreds is near enough.
    assert any(check_effect() == [CallsUnseen] for _ in range(3))


def test_an_open_connection_counts_without_being_closed(db):
    client = db.pooled()
    fault = db.inject("latency", delay="5ms")
    round_trip_s(client)
    assert untested(db, fault, client) == []


def test_a_call_that_was_under_way_is_left_to_the_judge(server):
    with Dependency(server, lambda connection: connection.recv(4) and connection.recv(4)) as db:
        (client := db.connect()).sendall(b"slow")
        time.sleep(0.3)
        assert untested(db, db.inject("timeout"), client) == [CallsUnseen]


def test_so_is_every_call_on_a_system_that_does_not_show_its_sockets(db, monkeypatch):
    client = db.pooled()
    monkeypatch.setattr(sys, "platform", "darwin")
    fault = db.inject("latency", delay="5ms")
    round_trip_s(client)
    assert untested(db, fault, client) == [CallsUnseen]
