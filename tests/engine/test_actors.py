"""Real actor processes. They are forked and replaced by Ray's fork server, run here without Ray."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from processes import alive
from stagestorm.engine import actors, preflight
from stagestorm.engine.actors import MAX_UNPLANNED_DEATHS, ActorPool
from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.fault_problems import SwitchUnconfirmed
from stagestorm.record.problems import ProcessDied, RestartFailed
from stagestorm.worker.assignment import assignment_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")

SERVER = """
import sys
from stagestorm.engine.ray_driver import ACTOR_MODULE, ForkServer
server = ForkServer(ACTOR_MODULE)
for line in sys.stdin:
    server.serve(*line.split())
"""
APP = """
import os, subprocess
assert not os.path.exists("broken"), "no database"
seen = []
def answer(question):
    seen.append(question)
    return len(seen)
def start_daemon():
    subprocess.run("setsid sleep 60 & echo $! >> daemons", shell=True)
"""
FAULT = {"call": "app:answer", "start": "0s", "duration": "1s"}
PLAN = {
    "target": {"function": "app:answer", "actors": 1},
    "load": {"phases": [{"rate": "1/s", "duration": "1s"}]},
    "cases": [{"input": "hello", "expect": {"$": 1}}],
    "faults": [
        {"name": "failing", "type": "stage_error", **FAULT},
        {"name": "slow", "type": "stage_delay", "delay": "1ms", **FAULT},
    ],
}


@pytest.fixture(scope="module")
def fork_server():
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], stdin=subprocess.PIPE, text=True
    ) as server:
        yield server


class Running:
    def __init__(self, supervisor, plan):
        self.events = []
        self.pool = ActorPool(supervisor, plan, [0], self._record)
        (self.slot,) = self.pool.slots

    @property
    def process(self):
        return psutil.Process(self.slot.process.tree.leader_pid)

    @property
    def frozen(self):
        return self.process.status() == psutil.STATUS_STOPPED

    async def outcome(self):
        return (await self.pool.send_probe(0, 0)).outcome

    def _record(self, rows):
        self.events += [e.type[6:] for e in rows.events if e.type.startswith("actor.")]


@pytest.fixture
def play(fork_server, tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)

    async def main(supervisor, scenario, changes):
        runnable = await preflight.load(supervisor, PLAN | changes, (), ())
        running = Running(supervisor, runnable.loaded.plan)
        try:
            await running.slot.control.open()
            print(
                running.slot.control.address, running.slot.log, file=fork_server.stdin, flush=True
            )
            await running.pool.build(assignment_for(runnable.loaded.draft, runnable.case_store))
            await running.pool.serve(None)
            running.pool.start()
            await asyncio.wait_for(scenario(running, running.slot), 60)
            await running.pool.stop()
        finally:
            await running.pool.close()

    def play(scenario, **changes):
        with Supervisor() as supervisor:
            asyncio.run(main(supervisor, scenario, changes))

    return play


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


def test_a_killed_actor_is_replaced_after_the_last_kill_with_the_faults_then_active(play):
    async def scenario(running, slot):
        assert [await running.outcome(), await running.outcome()] == ["ok", "wrong"]
        slot.kill("one")
        slot.kill("two")
        await slot.switch("failing", True)
        slot.release("one")
        await until(slot.control._callers.qsize)
        await asyncio.sleep(0.05)
        assert not slot.serving
        slot.release("two")
        await until(lambda: slot.serving)
        assert await running.outcome() == "error"
        await slot.switch("failing", False)
        assert await running.outcome() == "ok"  # Its module is new.
        assert (running.events, slot.problems) == (["killed", "replaced"], [])

    play(scenario)


def test_a_pause_holds_up_no_switch_and_outlasts_its_actor(play):
    async def scenario(running, slot):
        slot.pause("freeze")
        await until(lambda: running.frozen)
        await slot.switch("slow", True)
        slot.kill("crash")
        slot.release("crash")
        await until(lambda: slot.serving and running.frozen)
        await slot.switch("failing", True)
        slot.release("freeze")
        await slot.switch("slow", False)
        assert await running.outcome() == "error"

    play(scenario)


def test_a_switch_that_is_not_confirmed_is_an_error(play, monkeypatch):
    async def scenario(running, slot):
        running.process.suspend()
        await until(lambda: running.frozen)
        with pytest.raises(FaultError) as raised:
            await slot.switch("slow", True)
        assert isinstance(raised.value.reason, SwitchUnconfirmed)
        running.process.resume()

    monkeypatch.setattr(actors, "_SWITCH_TIMEOUT_S", 0.05)
    play(scenario)


def test_any_other_death_is_a_problem_and_is_replaced_only_so_often(play):
    async def scenario(running, slot):
        for deaths in range(1, MAX_UNPLANNED_DEATHS + 2):
            await until(lambda: slot.serving)
            running.process.kill()
            await until(lambda deaths=deaths: running.events.count("died") == deaths)
        await asyncio.wait(running.pool._running.values())
        assert running.events.count("replaced") == MAX_UNPLANNED_DEATHS
        assert list(map(type, slot.problems)) == [ProcessDied]

    play(scenario)


def test_a_kill_does_not_explain_a_death_that_came_before_it(play):
    async def scenario(running, slot):
        (process := running.process).kill()
        while alive([process]):
            pass  # Without letting the slot notice.
        slot.kill("crash")
        await until(lambda: slot.problems)
        assert not slot.met

    play(scenario)


def test_a_replacement_that_cannot_build_is_a_problem_until_one_can(play, monkeypatch, tmp_path):
    async def scenario(running, slot):
        (tmp_path / "broken").touch()
        slot.kill("crash")
        slot.release("crash")
        await until(lambda: slot.problems)
        assert isinstance(slot.problems[0], RestartFailed)
        assert "no database" in str(slot.problems[0])
        (tmp_path / "broken").unlink()
        await until(lambda: slot.serving)
        assert slot.problems == []

    monkeypatch.setattr(actors, "_RETRY_S", (0.05,))
    play(scenario)


def test_the_time_before_an_actor_serves_is_not_taken_for_a_blocked_loop(play):
    async def scenario(running, slot):
        slot.process._reported_at -= 60  # As if the baselines had taken a minute.
        await slot.serve()
        assert slot.process.take_loop_lag_s() < 30

    play(scenario)


def test_a_first_actor_that_cannot_build_refuses_the_run(play, tmp_path):
    (tmp_path / "broken").touch()
    with pytest.raises(SetupError, match="no database"):
        play(None)


def test_passing_the_memory_limit_is_no_problem_of_the_harness(play):
    async def scenario(running, slot):
        running.pool.plan.target.__dict__["memory_limit"] = 1
        await until(lambda: "replaced" in running.events)
        assert (running.events[0], slot.problems) == ("out_of_memory", [])

    play(scenario, target=PLAN["target"] | {"memory_limit": "10GB"})


def test_before_run_runs_once_and_a_daemon_that_it_starts_ends_with_the_run(play, tmp_path):
    daemons = []

    async def scenario(running, slot):
        slot.kill("crash")
        slot.release("crash")
        await until(lambda: slot.serving)
        daemons.extend(
            psutil.Process(int(pid)) for pid in (tmp_path / "daemons").read_text().split()
        )
        assert len(alive(daemons)) == 1

    play(scenario, before_run="app:start_daemon")
    assert alive(daemons) == []
