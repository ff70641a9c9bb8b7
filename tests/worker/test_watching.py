import json
import time
from itertools import pairwise

import pytest

from stagestorm.outcomes import Outcome
from stagestorm.record.events import LOOP_BLOCKED, WORK_LEFT
from stagestorm.worker import watch

APP = """
def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until: pass

async def sleeps(_): time.sleep(0.4)
async def burns(_): burn(0.15)
async def spawns(_): await asyncio.create_task(burns(_))
async def waits(_): await asyncio.sleep(0.2)
async def brief(_): burn(0.01)

def build(name):
    time.sleep(0.11)
    stages = {"before": brief, "beside": waits, "culprit": globals()[name]}
    pipeline = Pipeline()
    for name, runner in stages.items():
        pipeline = pipeline.with_stage(name, runner, Kind.WORK)
    return pipeline

async def check(input, output):
    burn(0.15)
    return True

released = threading.Event()
def in_thread(_): released.wait(5)
async def hands_off(_): await asyncio.to_thread(released.wait, 5)
async def obeys(_): await asyncio.sleep(5)
async def swallows(_):
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(5)
    while not released.is_set():
        await asyncio.sleep(0.005)
"""


def of_type(served, name):
    return [event for event in served.events if event.type == name]


@pytest.mark.parametrize(("name", "lines"), [("sleeps", {7}), ("burns", {5}), ("spawns", {5})])
def test_a_held_loop_is_put_down_to_its_stage(serve, name, lines):
    served = serve(APP, {"pipeline": "app:build", "args": {"name": name}})
    (event,) = of_type(served, LOOP_BLOCKED)
    assert (event.subject, event.request) == ("culprit", 0)
    assert 100 < float(event.value) < 2000
    place = json.loads(event.data)
    assert place["file"].endswith("app.py")
    assert place["line"] in lines


def test_a_function_is_named_but_not_the_check_in_the_same_step(serve):
    served = serve(APP, {"function": "app:burns"}, check="app:check")
    assert [event.subject for event in of_type(served, LOOP_BLOCKED)] == ["burns"]
    assert serve(APP, {"function": "app:brief"}, check="app:check").events == []


def test_a_queue_of_short_steps_is_not_a_held_loop(serve):
    assert serve(APP, {"function": "app:brief"}, ["hi"] * 20, together=True).events == []


def test_time_in_which_the_step_neither_ran_nor_blocked_is_not_its_own(serve, monkeypatch):
    readings = iter(range(10**6))
    monkeypatch.setattr(watch, "monotonic", lambda: time.monotonic() + next(readings))
    assert serve(APP, {"function": "app:brief"}).events == []


def after(wait_s, then=lambda app: None, more_s=0.0):
    """For `until`, which is first asked when the request has timed out."""
    asked_at = []

    def until(app):
        asked_at.append(time.monotonic())
        # A stall of the machine counts for little, as the timers under test stood still too.
        waited_s = sum(min(later - earlier, 0.02) for earlier, later in pairwise(asked_at))
        if waited_s > wait_s:
            then(app)
        return waited_s > wait_s + more_s

    return until


@pytest.mark.parametrize("name", ["in_thread", "hands_off", "swallows"])
def test_work_after_the_deadline_is_recorded_when_it_ends(serve, name):
    until = after(0.25, lambda app: app.released.set(), 0.1)
    served = serve(APP, {"function": f"app:{name}", "timeout": "50ms"}, until=until)
    (event,) = of_type(served, WORK_LEFT)
    assert (served.outcomes, event.subject, event.request) == ([Outcome.TIMEOUT], name, 0)
    assert float(event.value) > 200


def test_work_that_outlasts_the_run_is_recorded(serve):
    served = serve(APP, {"function": "app:in_thread", "timeout": "20ms"}, until=after(0.25))
    served.app.released.set()
    assert [json.loads(event.data) for event in served.events] == [{"finished": False}]


def test_a_call_that_stops_when_cancelled_leaves_nothing(serve):
    served = serve(APP, {"function": "app:obeys", "timeout": "20ms"}, until=after(0.15))
    assert (served.outcomes, served.events) == ([Outcome.TIMEOUT], [])
