"""What passes through a proxy, and how it is counted."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from faults.sockets import PATIENCE_S, Dependency, connect, is_closed, round_trip_s
from stagestorm.faults.tcp.api import ToxiproxyApi
from stagestorm.hosts import LOOPBACK


@pytest.mark.parametrize("latency", [None, {"delay": "20ms", "jitter": "20ms"}])
def test_a_large_transfer_arrives_whole_and_in_order(db, latency):
    if latency:
        db.inject("latency", **latency)
    data = random.Random(1).randbytes(8_000_000)
    client = db.connect()
    with ThreadPoolExecutor() as pool, client.makefile("rb") as replies:
        pool.submit(client.sendall, data)
        assert replies.read(len(data)) == data


def test_a_delayed_reply_outlives_the_dependencys_close(server):
    with Dependency(server, lambda connection: connection.sendall(b"bye")) as db:
        db.inject("latency", delay="50ms")
        with db.connect().makefile("rb") as replies:
            assert replies.read() == b"bye"


def test_a_clients_close_reaches_the_dependency_after_its_data(server):
    received, ended = [], threading.Event()

    def serve(connection):
        with connection.makefile("rb") as stream:
            received.append(stream.read())
        ended.set()

    with Dependency(server, serve) as db:
        with db.connect() as client:
            client.sendall(b"last words")
        assert ended.wait(PATIENCE_S)
    assert received == [b"last words"]


def test_a_dead_upstream_accepts_and_closes(server, supervisor):
    proxies, run = server
    with connect(run(proxies.open("dead", LOOPBACK, supervisor.reserve_port()))) as client:
        assert is_closed(client)


def test_an_ipv6_upstream(server):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with Dependency(server, host="::1") as db:
        round_trip_s(db.connect())


@pytest.mark.parametrize("name", ["..", "größe"])
def test_any_name_that_a_plan_allows(server, name):
    with Dependency(server, name=name) as db:
        db.inject("latency", delay="1ms")
        db.pooled().close()
        assert db.bytes_carried() == 4


def test_bytes_are_counted_towards_each_dependency_alone(server, db):
    with Dependency(server) as unused:
        unused.connect().close()
        for _ in range(5):
            db.pooled().close()
        assert db.bytes_carried() == 20
        assert unused.bytes_carried() == 0


@pytest.mark.parametrize("keys", [{"kind": "timeout"}, {"kind": "latency", "delay": "100ms"}])
def test_bytes_that_got_no_reply_are_counted(db, keys):
    db.inject(**keys)
    with db.connect() as client:
        client.sendall(b"anyone?")
    assert db.bytes_carried() == 7


def test_bytes_on_a_connection_that_was_cut_are_counted(db):
    db.pooled()
    db.inject("disconnect")
    assert db.bytes_carried() == 4


def test_the_traffic_is_read_once_for_all_of_a_dependencys_faults(db, monkeypatch):
    first, second = db.inject("latency", delay="1ms"), db.inject("latency", delay="2ms")
    db.pooled().close()
    db.lift(first)
    db.lift(second)
    assert db.check_effect(first) == []
    monkeypatch.delattr(ToxiproxyApi, "bytes_received")
    assert db.check_effect(second) == []
