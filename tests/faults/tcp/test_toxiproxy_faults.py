"""The faults that only the real Toxiproxy serves, as a client feels them."""

import queue
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from faults.sockets import (
    PATIENCE_S,
    Dependency,
    connect,
    fault,
    is_closed,
    is_reset,
    is_silent,
    read_to_the_end,
    round_trip_s,
    running,
)
from stagestorm.errors import SetupError
from stagestorm.faults.tcp import connections
from stagestorm.hosts import LOOPBACK
from stagestorm.record.fault_problems import CutNothing, TooFewConnections

HARSH = {
    "latency": {"delay": "1m"},
    "bandwidth": {"rate": "1KB/s"},
    "slice": {"size": "1B", "delay": "1m"},
    "slow_close": {"delay": "1m"},
    "cut": {"after": "10KB"},
    "reset": {},
    "timeout": {},
}


@pytest.fixture(scope="module")
def binary(toxiproxy):
    return toxiproxy


@pytest.fixture
def received():
    return queue.Queue()


@pytest.fixture
def listener(server, received):
    """An echo that also reports all that it reads, down to the empty read at the end."""

    def serve(connection):
        while data := connection.recv(65536):
            received.put(data)
            connection.sendall(data)
        received.put(b"")

    with Dependency(server, serve) as dependency:
        yield dependency


def echoed(client, data):
    client.sendall(data)
    with client.makefile("rb") as replies:
        return replies.read(len(data))


def answering(clients):
    """Those of the clients that get an answer, given that the others never will."""
    for client in clients:
        client.sendall(b"ping")
    waiting, answered = set(clients), set()
    while waiting and (ready := select.select(list(waiting), [], [], 0.3)[0]):
        waiting -= set(ready)
        for client in ready:
            with suppress(ConnectionResetError):
                answered |= {client} if client.recv(4) == b"ping" else set()
    return answered


@pytest.mark.parametrize("direction", ["replies", "requests"])
def test_the_direction_decides_whether_the_request_arrives(listener, received, direction):
    silence = listener.inject("timeout", direction=direction)
    client = listener.connect()
    client.sendall(b"ping")
    assert is_silent(client)
    listener.lift(silence)
    assert is_closed(client)
    assert received.get(timeout=PATIENCE_S) == (b"ping" if direction == "replies" else b"")
    round_trip_s(listener.connect())


def test_latency_in_both_directions_is_paid_twice(db):
    db.inject("latency", delay="60ms", direction="both")
    assert round_trip_s(db.connect()) > 0.11


@pytest.mark.parametrize("direction", ["replies", "requests", "both"])
def test_reset_resets_new_connections_and_drops_pooled_ones(db, direction):
    pooled, idle = db.pooled(), db.pooled()
    reset = db.inject("reset", direction=direction)
    new = db.connect()
    for client in (pooled, new):
        client.sendall(b"ping")
    assert is_reset(new)
    assert is_closed(pooled)
    db.lift(reset)
    round_trip_s(idle)
    round_trip_s(db.connect())


@pytest.mark.parametrize("direction", ["replies", "requests"])
def test_bandwidth_slows_a_transfer_and_loses_nothing(db, direction):
    pooled, data = db.pooled(), bytes(range(200)) * 100
    narrow = db.inject("bandwidth", rate="100KB/s", direction=direction)
    started = time.monotonic()
    assert echoed(pooled, data) == data
    assert time.monotonic() - started > 0.15
    db.lift(narrow)


def test_slow_close_holds_back_the_dependencys_close_until_lifted(server):
    with Dependency(server, lambda connection: connection.sendall(b"bye")) as db:
        slow = db.inject("slow_close", delay="1m")
        client = db.connect()
        assert client.recv(3) == b"bye"
        assert is_silent(client)
        db.lift(slow)
        assert is_closed(client)


def test_slow_close_on_requests_holds_back_the_clients_close(listener, received):
    listener.inject("slow_close", delay="150ms", direction="requests")
    started = time.monotonic()
    listener.connect().close()
    assert received.get(timeout=PATIENCE_S) == b""
    assert time.monotonic() - started > 0.14


def test_slice_delivers_a_piece_at_a_time(db):
    sliced = db.inject("slice", size="4B", delay="1m")
    client = db.connect()
    client.sendall(b"0123456789abcdef")
    assert client.recv(16) == b"0123"
    assert is_silent(client)
    db.lift(sliced)
    assert client.recv(12, socket.MSG_WAITALL) == b"456789abcdef"


def test_uneven_slices_arrive_whole_and_in_order(db):
    db.inject("slice", size="2B", variation="1B", delay="0s", direction="both")
    assert echoed(db.connect(), bytes(range(256))) == bytes(range(256))


def test_cut_closes_after_that_many_bytes_counted_from_its_start(db):
    pooled = db.pooled()
    cut = db.inject("cut", after="6B")
    for client in (pooled, db.connect()):
        client.sendall(b"0123456789")
        assert read_to_the_end(client) == b"012345"
    db.lift(cut)
    with db.connect() as client:
        assert echoed(client, b"0123456789") == b"0123456789"
    assert db.check_effect(cut) == []


def test_cut_on_requests_shortens_what_the_dependency_reads(listener, received):
    listener.inject("cut", after="3B", direction="requests")
    listener.connect().sendall(b"0123456789")
    assert received.get(timeout=PATIENCE_S) == b"012"


def test_a_cut_that_was_never_reached_tested_nothing(db):
    cut = db.inject("cut", after="1KB")
    db.pooled().close()
    assert db.check_effect(cut) == [CutNothing(cut.name, 1000, 4)]


@pytest.mark.parametrize("kind", ["latency", "timeout", "reset"])
def test_a_share_counts_connections(db, kind):
    clients = [db.pooled() for _ in range(60)]
    some = db.inject(kind, share="50%", **HARSH[kind])
    assert 5 < len(answering(clients)) < 55
    db.lift(some)
    for client in clients:
        client.close()
    assert db.check_effect(some) == []


def test_a_share_that_met_few_connections_is_untested_until_it_has_repeated_enough(server, db):
    proxies, run = server
    for _ in range(10):
        db.pooled().close()
    some = fault("slice", db.name, size="1KB", share="50%")

    def interval():
        time.sleep(0.05)
        run(proxies.inject(some))
        for _ in range(4):
            db.pooled().close()
        db.lift(some)

    interval()
    (reason,) = db.check_effect(some)
    assert (type(reason), reason.needed) == (TooFewConnections, 7)
    interval()
    assert db.check_effect(some) == []


def test_a_share_of_nothing_does_nothing_and_needs_no_call(db):
    none = db.inject("reset", share="0%")
    assert db.check_effect(none) == []
    round_trip_s(db.connect())


def test_an_odd_share_reads_back(db):
    db.inject("latency", delay="1ms", share="33.3333333333%")


def test_the_table_of_a_machine_without_proc(monkeypatch, tmp_path):
    (tmp_path / "netstat").write_text(
        "#!/bin/sh\n"
        "echo 'tcp4  0  0  127.0.0.1.20000  127.0.0.1.50001  ESTABLISHED'\n"
        "echo 'tcp4  0  0  127.0.0.1.50001  127.0.0.1.20000  ESTABLISHED'\n"
        "echo 'tcp4  0  0  127.0.0.1.50002  127.0.0.1.20000  TIME_WAIT'\n"
        "echo 'tcp4  0  0  127.0.0.1.20000  *.*              LISTEN'\n"
    )
    (tmp_path / "netstat").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(connections, "_LINUX_TABLE", tmp_path / "absent")
    assert connections.clients_of(20000) == {50001: True, 50002: False}


@pytest.mark.parametrize("step", [1, -1])
def test_all_overlap_and_flap_over_held_data_and_clients_that_gave_up(supervisor, binary, step):
    planned = [fault(kind, direction="both", **keys) for kind, keys in HARSH.items()]
    with running(supervisor, binary, planned) as server, Dependency(server, name="db") as db:
        proxies, run = server
        for order in (planned, planned[::-1]):
            for each in order:
                run(proxies.inject(each))
                db.connect().sendall(bytes(5_000))
                with db.connect() as quitter:
                    quitter.sendall(bytes(50_000))
            for each in order[::step]:
                db.lift(each)
            assert echoed(db.connect(), bytes(500_000)) == bytes(500_000)


@pytest.mark.long
@pytest.mark.alone
def test_a_timeout_flaps_over_streams_whose_clients_keep_giving_up(supervisor, binary):
    sliced, some = fault("slice", size="16B", delay="0s"), fault("timeout", share="10%")
    done = threading.Event()

    def give_up(port):
        while not done.is_set():
            with suppress(OSError), connect(port) as client:
                client.sendall(bytes(2_000))
                time.sleep(0.005)

    with (
        running(supervisor, binary, [sliced, some]) as server,
        Dependency(server, name="db") as db,
        ThreadPoolExecutor() as pool,
    ):
        proxies, run = server
        run(proxies.inject(sliced))
        try:
            for _ in range(2):
                pool.submit(give_up, db.port)
            for _ in range(40):
                run(proxies.inject(some))
                db.lift(some)
        finally:
            done.set()
        round_trip_s(db.connect())


def test_a_lift_releases_a_large_reply_held_by_two_faults(server):
    reply = bytes(2_000_000)
    with Dependency(server, lambda connection: connection.sendall(reply)) as db:
        slow, narrow = db.inject("latency", delay="1ms"), db.inject("bandwidth", rate="1KB/s")
        client = db.connect()
        assert client.recv(1, socket.MSG_PEEK)
        db.lift(slow)
        db.lift(narrow)
        assert read_to_the_end(client) == reply


def test_the_embedded_proxy_refuses_a_plan_that_needs_more(supervisor):
    planned = [
        fault("latency", delay="1s", direction="downstream", share="100%"),
        fault("reset"),
        fault("disconnect"),
        fault("timeout", share="50%"),
        fault("timeout", direction="both"),
        fault("reset", share="0%"),
    ]
    with (
        pytest.raises(SetupError, match="doctor --install") as raised,
        running(supervisor, None, planned),
    ):
        pass
    assert [problem.key for problem in raised.value.problems] == [("faults", i) for i in (1, 3, 4)]


def test_a_proxy_that_cannot_open_is_a_setup_error(server, supervisor, monkeypatch):
    proxies, run = server
    with socket.create_server((LOOPBACK, 0)) as taken:
        monkeypatch.setattr(supervisor, "reserve_port", lambda: taken.getsockname()[1])
        with pytest.raises(SetupError, match=r"Could not open a proxy to taken.*in use"):
            run(proxies.open("taken", LOOPBACK, taken.getsockname()[1]))
