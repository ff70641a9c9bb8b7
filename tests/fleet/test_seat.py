"""A seat whose actors are idle processes, for which the test speaks."""

import asyncio
import subprocess
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import psutil
import pytest

from processes import alive
from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.fleet import life, seat
from stagestorm.fleet.process_tree import ProcessTree
from stagestorm.fleet.seat import MAX_UNPLANNED_DEATHS, Seat


class Actor:
    """Both a peer and its link. It echoes switches while it is awake."""

    name, log = "actor-0", Path("actor-0.log")

    def __init__(self, process):
        self.process, self.pid, self.link = process, process.pid, self
        self.told, self.unread, self.deaf = [], [], False

    @property
    def frozen(self):
        return self.process.status() == psutil.STATUS_STOPPED

    def send(self, message):
        self.told.append((message.fault, message.on))
        self.unread.append(message)

    async def receive(self):
        await until(
            lambda: not alive([self.process]) or (self.unread and not (self.frozen or self.deaf))
        )
        return self.unread.pop(0) if alive([self.process]) else None


class Placement:
    def __init__(self, stack):
        self.actors, self.events, self.builds, self._stack = [], [], True, stack

    def spawn(self):
        process = self._stack.enter_context(psutil.Popen(["sleep", "60"]))
        self._stack.callback(ProcessTree(process.pid).kill)
        self.actors.append(Actor(process))
        return self.actors[-1]

    @asynccontextmanager
    async def new_actor(self, first):
        yield self.spawn()

    async def build(self, index, actor):
        if not self.builds:
            raise SetupError("no database")

    def admit(self, first, actor):
        actor.told.append("admitted")

    def report(self, seen):
        self.events += [event.type.removeprefix("actor.") for event in seen.events]


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


def play(scenario, limit_bytes=None):
    async def main(placement):
        place = Seat(0, placement.spawn(), placement)
        keeper = place.keep(placement.report, limit_bytes)
        await asyncio.wait_for(scenario(place, placement), 30)
        keeper.cancel()
        await asyncio.wait([keeper])
        assert keeper.cancelled() or keeper.result() is None

    with ExitStack() as stack:
        asyncio.run(main(Placement(stack)))


def test_a_killed_actor_is_replaced_after_the_last_kill_with_the_faults_then_active():
    async def scenario(place, world):
        await place.switch("over", True)
        place.kill("one")
        place.kill("two")
        await place.switch("over", False)
        await place.switch("slow", True)
        place.release("one")
        await until(lambda: len(world.actors) == 2)
        await asyncio.sleep(0.05)
        assert not place.serving
        place.release("two")
        await until(lambda: place.serving)
        assert world.actors[1].told == [("slow", True), "admitted"]
        assert (world.events, place.problems) == (["killed", "replaced"], [])

    play(scenario)


def test_a_pause_holds_up_no_switch_and_outlasts_its_actor():
    async def scenario(place, world):
        place.pause("freeze")
        await until(lambda: world.actors[0].frozen)
        await place.switch("slow", True)
        place.kill("crash")
        place.release("crash")
        await until(lambda: place.serving and world.actors[-1].frozen)
        place.release("freeze")
        await until(lambda: not world.actors[1].frozen)

    play(scenario)


def test_a_switch_that_is_not_confirmed_is_an_error(monkeypatch):
    async def scenario(place, world):
        world.actors[0].deaf = True
        with pytest.raises(FaultError, match="did not turn the fault slow on"):
            await place.switch("slow", True)

    monkeypatch.setattr(life, "ECHO_TIMEOUT_S", 0.05)
    play(scenario)


def test_any_other_death_is_trouble_and_is_made_good_only_so_often():
    async def scenario(place, world):
        for deaths in range(1, MAX_UNPLANNED_DEATHS + 2):
            await until(lambda: place.serving)
            world.actors[-1].process.kill()
            await until(lambda deaths=deaths: world.events.count("died") == deaths)
        assert len(world.actors) == MAX_UNPLANNED_DEATHS + 1
        assert "died during the run" in str(place.problems[0])

    play(scenario)


def test_a_kill_does_not_explain_a_death_that_came_before_it():
    async def scenario(place, world):
        world.actors[0].process.kill()
        world.actors[0].process.wait()
        place.kill("crash")
        await until(lambda: place.problems)
        assert not place.met

    play(scenario)


def test_a_replacement_that_cannot_build_is_a_doubt_until_one_can(monkeypatch):
    async def scenario(place, world):
        world.builds = False
        place.kill("crash")
        place.release("crash")
        await until(lambda: place.problems)
        assert "actor-0 never came back: no database" in str(place.problems[0])
        world.builds = True
        await until(lambda: place.serving)
        assert place.problems == []

    monkeypatch.setattr(seat, "_RETRY_S", (0.05,))
    play(scenario)


def test_passing_the_memory_limit_is_not_the_harness_trouble():
    async def scenario(place, world):
        await until(lambda: "replaced" in world.events)
        assert (world.events[0], place.problems) == ("out_of_memory", [])

    play(scenario, limit_bytes=1)


def test_an_actors_children_are_weighed_and_killed_with_it():
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as parent:
        child, tree = psutil.Process(int(parent.stdout.readline())), ProcessTree(parent.pid)
        weighed = tree.resident_above(1), tree.resident_above(1e9), parent.memory_info().rss
        assert tree.kill()
        assert parent.stdout.read() == b""
    assert weighed[0] > weighed[2]
    assert weighed[1] is None
    asyncio.run(asyncio.wait_for(until(lambda: not alive([child])), 10))
    assert not tree.kill()
