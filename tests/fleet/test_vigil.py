import asyncio

import psutil
import pytest

from processes import alive, wait_until
from stagestorm.fleet.vigil import Part, Vigil, keep_asking


def test_a_part_is_down_while_frozen_or_dead_but_an_actors_death_is_left_to_its_seat():
    with psutil.Popen(["sleep", "60"]) as process:
        vigil = Vigil(lambda: [Part("proxy", process.pid), Part("actor-1", process.pid, 1)])

        def news():
            return {(row.type, row.subject, row.value, row.actor) for row in vigil.look()}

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
    monkeypatch.setattr("stagestorm.fleet.vigil._EVERY_S", 0)
    replies, rows = [True, False, False, True], []

    async def answers():
        return replies.pop(0)

    with pytest.raises(IndexError):
        asyncio.run(keep_asking("toxiproxy", answers, rows.extend))
    assert [row.type for row in rows] == ["harness.down", "harness.up"]
