import asyncio

import psutil
import pytest

from processes import alive, wait_until
from stagestorm.engine.health import HealthCheck, Watched, poll_server


def test_a_part_is_down_while_frozen_or_dead_but_an_actors_death_is_left_to_its_slot():
    with psutil.Popen(["sleep", "60"]) as process:
        watched = [
            Watched("proxy", "proxy", process.pid, checked=True),
            Watched("actor-1", "actor", process.pid, checked=True, actor=1),
            Watched("service-web", "service", process.pid),
        ]
        check = HealthCheck(lambda: watched)

        def news():
            return {(row.type, row.subject, row.value, row.actor) for row in check.sample().events}

        try:
            assert news() == set()
            process.suspend()
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
            assert news() == set()
            down = "harness.down"
            assert news() == {
                (down, "proxy", "was frozen", None),
                (down, "actor-1", "was frozen", 1),
            }
            assert news() == set()
            process.resume()
            wait_until(lambda: process.status() != psutil.STATUS_STOPPED)
            assert {each[:2] for each in news()} == {
                ("harness.up", "proxy"),
                ("harness.up", "actor-1"),
            }
        finally:
            process.kill()
        wait_until(lambda: not alive([process]))
        assert news() | news() == {(down, "proxy", "died", None)}


def test_a_server_that_is_not_ours_is_down_while_it_does_not_answer(monkeypatch):
    monkeypatch.setattr("stagestorm.engine.health._EVERY_S", 0)
    replies, rows = [True, False, False, True], []

    async def answers():
        return replies.pop(0)

    with pytest.raises(IndexError):
        asyncio.run(poll_server("toxiproxy", answers, lambda new: rows.extend(new.events)))
    assert [row.type for row in rows] == ["harness.down", "harness.up"]
