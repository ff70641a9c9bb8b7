"""Each fault as a client feels it. Delays have lower bounds; only a lifted minute has an upper."""

import asyncio
import queue
import threading
import time
from contextlib import suppress

from faults.sockets import (
    PATIENCE_S,
    Dependency,
    fault,
    is_closed,
    is_refused,
    is_silent,
    round_trip_s,
)
from stagestorm.faults.injector import FaultError
from stagestorm.faults.tcp import api


def test_latency_delays_pooled_and_new_connections(db):
    pooled = db.pooled()
    db.inject("latency", delay="100ms")
    assert round_trip_s(pooled) > 0.09
    assert round_trip_s(db.connect()) > 0.09


def test_jitter_varies_the_delay(db):
    db.inject("latency", delay="1ms", jitter="60ms")
    client = db.connect()
    assert any(round_trip_s(client) > 0.03 for _ in range(100))
    assert any(round_trip_s(client) < 0.03 for _ in range(100))


def test_lifting_latency_releases_what_it_held_and_keeps_connections(db):
    pooled = db.pooled()
    slow = db.inject("latency", delay="1m")
    pooled.sendall(b"held")
    assert is_silent(pooled)
    db.lift(slow)
    assert pooled.recv(4) == b"held"
    round_trip_s(pooled)
    round_trip_s(db.connect())


def test_timeout_is_silent_until_lifted_and_then_closes(db):
    pooled = db.pooled()
    silence = db.inject("timeout")
    clients = [pooled, db.connect()]
    for client in clients:
        client.sendall(b"ping")
        assert is_silent(client)
    db.lift(silence)
    assert all(map(is_closed, clients))
    round_trip_s(db.connect())


def test_disconnect_closes_and_refuses_until_lifted(db):
    pooled = db.pooled()
    down = db.inject("disconnect")
    assert is_closed(pooled)
    assert is_refused(db.port)
    db.lift(down)
    round_trip_s(db.connect())


def test_a_fault_spares_other_dependencies(server, db):
    with Dependency(server) as other:
        pooled = other.pooled()
        db.inject("timeout")
        db.inject("disconnect")
        round_trip_s(pooled)


def test_two_disconnects_end_with_the_last(db):
    first, second = db.inject("disconnect"), db.inject("disconnect")
    db.lift(first)
    assert is_refused(db.port)
    db.lift(second)
    round_trip_s(db.connect())


def test_two_timeouts_end_with_the_last(db):
    pooled = db.pooled()
    first, second = db.inject("timeout"), db.inject("timeout")
    db.lift(first)
    pooled.sendall(b"ping")
    assert is_silent(pooled)
    db.lift(second)
    assert is_closed(pooled)


def test_latencies_add_up_and_are_lifted_one_by_one(db):
    pooled = db.pooled()
    long = db.inject("latency", delay="1m")
    db.inject("latency", delay="80ms")
    db.inject("latency", delay="80ms")
    db.lift(long)
    assert round_trip_s(pooled) > 0.15


def test_a_latency_that_starts_during_a_disconnect_outlasts_it(db):
    down = db.inject("disconnect")
    db.inject("latency", delay="100ms")
    assert is_refused(db.port)
    db.lift(down)
    assert round_trip_s(db.connect()) > 0.09


def test_changes_made_at_the_same_moment_all_land(server, db):
    proxies, run = server
    down = db.inject("disconnect")
    slow = [fault("latency", db.name, delay="40ms") for _ in range(3)]

    async def change():
        await asyncio.gather(proxies.lift(down), *map(proxies.inject, slow))

    run(change())
    assert round_trip_s(db.connect()) > 0.11


def test_lifting_what_is_not_injected_does_nothing(db):
    pooled = db.pooled()
    db.lift(fault("timeout", db.name))
    db.lift(fault("timeout", "never-opened"))
    round_trip_s(pooled)


def test_latency_lifts_over_streams_whose_clients_gave_up(server):
    streamed = queue.Queue()

    def stream(connection):
        for _ in range(10):
            connection.sendall(b"token")
            time.sleep(0.005)
        streamed.put(None)
        connection.recv(1)

    with Dependency(server, stream) as llm:
        slow = llm.inject("latency", delay="1m")
        clients = [llm.connect() for _ in range(3)]
        for _ in clients:
            streamed.get(timeout=PATIENCE_S)
        for client in clients:
            client.close()
        llm.lift(slow)
        assert llm.connect().recv(5) == b"token"


def test_latency_lifts_behind_a_reader_that_left_a_large_reply_unread(server):
    reply = bytes(10_000_000)
    sent = threading.Event()

    def serve(connection):
        connection.sendall(reply)
        sent.set()

    with Dependency(server, serve) as db:
        slow = db.inject("latency", delay="1m")
        with db.connect().makefile("rb") as replies:
            assert sent.wait(PATIENCE_S)
            db.lift(slow)
            assert replies.read() == reply


def test_a_stalled_reader_holds_up_its_sender_but_not_a_lift(server, db, monkeypatch):
    held_up = threading.Event()

    def flood(connection):
        connection.settimeout(0.3)
        try:
            for _ in range(256):
                connection.sendall(bytes(2**20))
        except TimeoutError:
            held_up.set()
            connection.settimeout(None)
            connection.recv(1)

    proxies, _ = server
    with Dependency(server, flood) as flooder:
        slow = flooder.inject("latency", delay="1ms")
        flooder.connect()
        assert held_up.wait(PATIENCE_S)
        started = time.monotonic()
        if proxies.kind == "embedded":
            flooder.lift(slow)
        else:
            # With every buffer full, Toxiproxy changes no toxic, so the lift can only give up.
            with monkeypatch.context() as patch, suppress(FaultError):
                patch.setattr(api, "_DEADLINE_S", 0.3)
                flooder.lift(slow)
        assert time.monotonic() - started < PATIENCE_S
        db.inject("disconnect")
        assert is_refused(db.port)
