"""The sender on a fake clock, with the test as its actors."""

import socket
from collections import Counter

import pytest

from stagestorm.load.control import LoadShare
from stagestorm.load.sender import Sender, scheduled
from stagestorm.outcomes import Outcome
from stagestorm.plan.schedule import CaseOrder, Schedule, Segment, Users
from stagestorm.processes.wire import Channel, Reply, Request

HUNDRED_A_SECOND = Schedule((Segment(0, 2, 100, 100),), "uniform")


@pytest.fixture
def connected(request):
    pairs = [socket.socketpair() for _ in range(2)]
    actors = [Channel(theirs, list[Request]) for _, theirs in pairs]
    share = LoadShare(getattr(request, "param", HUNDRED_A_SECOND), timeout_s=1, actors=["a", "b"])
    yield Sender(share, [Channel(ours, Reply) for ours, _ in pairs], lambda _: None), actors
    for pair in pairs:
        for end in pair:
            end.close()


def received(actor):
    return [request for batch in actor.receive() for request in batch]


def step_through(sender, start_s, end_s):
    ticks = range(round(start_s * 100), round(end_s * 100))
    return [row for tick in ticks for row in sender.step(tick / 100)]


def test_it_keeps_sending_when_nothing_answers(connected):
    sender, actors = connected
    assert step_through(sender, 0, 2) == []
    assert [len(received(actor)) for actor in actors] == [100, 100]


def test_silence_ends_in_one_timeout_for_each_request(connected):
    sender, _ = connected
    rows = step_through(sender, 0, 6)
    assert [row.id for row in rows] == list(range(200))
    assert {(row.outcome, row.latency_ms) for row in rows} == {(Outcome.TIMEOUT, 1000)}
    assert sender.finished


def test_latency_runs_from_when_the_request_was_due(connected):
    sender, actors = connected
    sender.step(0.003)
    actors[0].send(Reply(0, Outcome.OK, started_at=0.005, ended_at=0.025))
    (row,) = sender.step(0.4)
    parts_ms = (row.send_lag_ms, row.queue_ms, row.service_ms, row.latency_ms)
    assert parts_ms == pytest.approx((3, 2, 20, 25))


def test_a_reply_after_the_timeout_is_not_a_second_outcome(connected):
    sender, actors = connected
    rows = step_through(sender, 0, 3.5)
    actors[0].send(Reply(0, Outcome.OK, 0, 0))
    assert sorted(row.id for row in rows + step_through(sender, 3.5, 6)) == list(range(200))


def test_what_it_could_not_send_in_time_is_unsent(connected):
    sender, _ = connected
    assert Counter(row.outcome for row in sender.step(1.505)) == {Outcome.UNSENT: 51}


def test_its_own_stall_does_not_time_out_requests_that_were_answered(connected):
    sender, actors = connected
    sender.step(0)
    assert 0 not in [row.id for row in sender.step(60)]
    actors[0].send(Reply(0, Outcome.OK, 0, 0.02))
    assert [row.outcome for row in sender.step(60.01)] == [Outcome.OK]


def test_a_dead_actor_loses_its_requests_and_gets_no_more(connected):
    sender, actors = connected
    step_through(sender, 0, 1)
    actors[0].socket.close()
    lost = step_through(sender, 1, 2)
    assert {(row.outcome, row.actor) for row in lost} == {(Outcome.LOST, 0)}
    assert len(lost) + len(received(actors[1])) == 200
    assert len(lost) == 50


def test_a_replacement_gets_its_share_of_the_requests_again():
    (first, dies), (second, replacement) = socket.socketpair(), socket.socketpair()
    with first, dies, second, replacement:
        waiting = {}
        share = LoadShare(HUNDRED_A_SECOND, timeout_s=5, actors=["a"])
        sender = Sender(share, [Channel(first, Reply)], lambda actor: waiting.pop(actor, None))
        dies.close()
        lost = step_through(sender, 0, 1)
        waiting[0] = Channel(second, Reply)
        lost += step_through(sender, 1, 2)
        sent = received(Channel(replacement, list[Request]))
    assert {row.outcome for row in lost} == {Outcome.LOST}
    assert [request.id for request in [*lost, *sent]] == list(range(200))
    assert len(sent) > 90


def test_cutting_short_loses_what_is_in_flight(connected):
    sender, _ = connected
    step_through(sender, 0, 0.5)
    assert Counter(row.outcome for row in sender.cut_short()) == {Outcome.LOST: 50}
    assert sender.finished


@pytest.mark.parametrize("workers", [2, 3, 7])
@pytest.mark.parametrize("arrivals", ["poisson", "uniform", "bursty"])
def test_workers_share_one_schedule_exactly(workers, arrivals):
    schedule, deck = Schedule((Segment(0, 5, 10, 2000),), arrivals), CaseOrder(3, (1, 2, 3))
    shares = [LoadShare(schedule, 1, [], deck, 4, (index,), workers) for index in range(workers)]
    together = sorted(arrival for share in shares for arrival in scheduled(share, schedule))
    assert together == list(scheduled(LoadShare(schedule, 1, [], deck, 4), schedule))


@pytest.mark.parametrize("connected", [Users(count=4, think_s=0.1, duration_s=2)], indirect=True)
def test_in_a_closed_loop_each_user_waits_for_its_answer_and_then_thinks(connected):
    sender, actors = connected
    rows = []
    for tick in range(300):
        rows += sender.step(tick / 100)
        for actor in actors:
            for request in received(actor):
                actor.send(Reply(request.id, Outcome.OK, request.due_at, request.due_at + 0.4))
    expected_s = [round * 0.5 + user * 0.025 for round in range(4) for user in range(4)]
    assert [row.due_s for row in sorted(rows, key=lambda row: row.id)] == pytest.approx(expected_s)
    assert sender.finished


@pytest.mark.parametrize("connected", [Users(count=4, think_s=0, duration_s=2)], indirect=True)
def test_users_whose_actors_are_all_dead_do_not_spin(connected):
    sender, actors = connected
    for actor in actors:
        actor.socket.close()
    assert Counter(row.outcome for row in step_through(sender, 0, 3)) == {Outcome.LOST: 8}


def test_a_channel_never_blocks_and_loses_nothing():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        writer, reader = Channel(ours, int), Channel(theirs, bytes)
        messages = [bytes([n]) * 100_000 for n in range(50)]
        for message in messages:
            writer.send(message)
        assert writer.backlog
        got = []
        while len(got) < len(messages):
            got += reader.receive()
            writer.flush()
    assert got == messages
