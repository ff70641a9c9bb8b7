"""`stagestorm capacity`, for real."""

import json
import signal

import pytest

from command import Command, write_plan

pytestmark = pytest.mark.long

POOL = """
import asyncio
from stageflow import Pipeline, StageKind, StageOutput

def build():
    slots = asyncio.Semaphore(2)

    async def greet(ctx):
        await asyncio.sleep(0.15)
        return StageOutput.ok()

    async def find(ctx):
        async with slots:
            await asyncio.sleep(0.1)
        return StageOutput.ok()

    pipeline = Pipeline().with_stage("greet", greet, StageKind.TRANSFORM)
    return pipeline.with_stage("find", find, StageKind.TRANSFORM, dependencies=("greet",))
"""


def capacity(folder, plan, *args):
    (write_plan(folder, plan) / "pool.py").write_text(POOL)
    return Command(folder, "capacity", "plan.yaml", "--out", "out", *args)


def saved(command):
    path = command.out / "capacity.json"
    return json.loads(path.read_text()) if path.exists() else {"trials": []}


def test_a_pool_is_found_to_give_way_and_ctrl_c_keeps_that(tmp_path):
    plan = """
    target: {pipeline: "pool:build", actors: 1}
    load: {profile: smoke, base: 12/s, arrivals: uniform}
    """
    command = capacity(tmp_path, plan)
    command.until(lambda: saved(command).get("broke_at_per_s") and saved(command)["rate_per_s"])
    command.process.send_signal(signal.SIGINT)
    assert command.finish().code == 130
    found = saved(command)
    assert 10 < found["rate_per_s"] < 22
    assert (found["ended"], found["gave_way"]["name"]) == ("interrupted", "find")
    assert all((command.out / t["folder"] / "report.html").exists() for t in found["trials"])
    assert "First to give way was stage find" in command.stdout


def test_a_fault_that_fails_every_request_leaves_no_capacity(tmp_path):
    plan = """
    target: {pipeline: "pool:build", actors: 1}
    load: {profile: smoke, base: 18/s}
    faults: [{name: down, type: stage_error, stage: greet, start: 2s, duration: 1s}]
    """
    command = capacity(tmp_path, plan, "--fault", "down").finish()
    found = saved(command)
    assert (command.code, found["rate_per_s"], found["gave_way"]["name"]) == (1, None, "greet")


def test_a_mistake_leaves_no_folder(tmp_path):
    plan = "{target: {function: 'app:echo'}, load: smoke}"
    command = capacity(tmp_path, plan, "--fault", "down").finish()
    assert (command.code, command.out.exists()) == (2, False)
    assert "the plan has no fault 'down'" in command.stderr


def test_a_short_hold_is_unconfirmed(tmp_path):
    plan = "{target: {function: 'app:echo', actors: 1}, load: {profile: smoke, base: 20/s}}"
    command = capacity(tmp_path, plan, "--max", "20/s", "--hold", "1s").finish()
    found = saved(command)
    assert (command.code, found["rate_per_s"], found["confirmed"]) == (3, 20, False)
    assert (found["ended"], found["trials"][-1]["hold"]) == ("finished", True)
    assert "INCONCLUSIVE: Capacity is unconfirmed, and may be less than 20/s." in command.stdout
