"""Whatever fails in mid-run, the run ends, says whose fault it was, and leaves no process."""

import signal
import time

import pytest

from command import run, start, steady
from processes import alive
from stagestorm.record.problems import ProcessDied

pytestmark = pytest.mark.long

CALLS_A_MODEL = f"""
target: {{function: "app:lists_models", timeout: 1s}}
dependencies: {{llm: {{simulate: openai, env: OPENAI_BASE_URL}}}}
load: {steady("40/s", "5s")}
"""
UNRULY = f"""
target: {{function: "app:misbehaves", timeout: 2s}}
load: {steady("40/s", "3s")}
cases: ["{{request_id}}"]
"""


KNOWN_BY = {
    "actor": "ray::Actor.__init__",
    "locust": "stagestorm.load.worker",
    "toxiproxy": "-proxy-metrics",
    "http-proxy": "stagestorm.faults.http.server",
    "simulated": "stagestorm.reference.llm_server",
}


def under_way(tmp_path, plan):
    running = start(tmp_path, plan)
    running.until(lambda: "Running." in running.stderr)
    return running


@pytest.mark.usefixtures("toxiproxy")
@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("toxiproxy", signal.SIGKILL),
        ("toxiproxy", signal.SIGSTOP),
        ("http-proxy", signal.SIGSTOP),
        ("simulated", signal.SIGKILL),
        pytest.param("actor", signal.SIGSTOP, marks=pytest.mark.cold),
        pytest.param("locust", signal.SIGSTOP, marks=pytest.mark.cold),
    ],
)
def test_a_part_of_ours_that_dies_or_freezes_is_not_the_targets_failure(tmp_path, name, sent):
    running = under_way(tmp_path, CALLS_A_MODEL)
    running.member(KNOWN_BY[name]).send_signal(sent)
    assert running.finish().code == 3, running.stdout
    assert running.summary["reasons"][0].startswith(name)
    assert running.outcomes.get("ok", 0) < 200


@pytest.mark.cold
def test_a_run_whose_ray_has_died_cannot_pass(tmp_path):
    running = under_way(tmp_path, f"target: {{function: 'app:echo'}}\nload: {steady('10/s', '2s')}")
    next(process for process in alive(running.family) if process.name() == "raylet").kill()
    assert running.finish().code == 3, running.stdout
    assert ProcessDied("ray") in running.manifest.problems


def test_a_coordinator_that_was_frozen_through_a_fault_says_that_it_came_late(tmp_path):
    fault = "faults: [{name: cut, type: disconnect, dependency: llm, start: 2s, duration: 1s}]"
    running = start(tmp_path, CALLS_A_MODEL + fault)
    running.until(running.answered)
    running.process.suspend()
    time.sleep(4)
    running.process.resume()
    assert running.finish().code == 3, running.stdout
    assert any("cut started" in reason for reason in running.summary["reasons"])
    assert running.outcomes.get("ok", 0) > 100


def test_a_generator_that_cannot_keep_up_is_not_the_targets_failure(tmp_path):
    load = "{workers: 1, phases: [{name: flood, rate: 400000/s, duration: 1s}]}"
    done = run(tmp_path, f"target: {{function: 'app:echo', timeout: 1s}}\nload: {load}")
    assert done.code == 3, done.stdout
    assert done.outcomes["unsent"] > 0


@pytest.mark.cold
def test_a_target_that_segfaults_leaves_its_stack_in_the_log(tmp_path):
    done = run(tmp_path, UNRULY.replace("misbehaves", "segfaults_at_fifty"))
    assert done.code in (1, 3)
    assert ProcessDied in map(type, done.manifest.problems)
    logs = "".join(log.read_text() for log in (done.out / "logs").glob("actor-*.log"))
    assert "Segmentation fault" in logs
    assert "segfaults_at_fifty" in logs


def test_huge_and_odd_answers_floods_and_deafness_to_cancelling_are_all_judged(tmp_path):
    done = run(tmp_path, UNRULY + "check: app:is_short_text")
    assert done.code == 1
    outcomes = done.table("requests").set_index("id")["outcome"]
    assert list(outcomes[[10, 20, 30, 110]]) == ["wrong", "wrong", "timeout", "ok"]
    assert sum(file.stat().st_size for file in done.out.rglob("*")) < 80 * 2**20
    logs = b"".join(log.read_bytes() for log in (done.out / "logs").glob("actor-*.log"))
    assert b"left out lines" in logs
