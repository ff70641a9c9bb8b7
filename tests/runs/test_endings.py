"""However a run ends, the ledger is whole and nothing is left. `finish` checks both."""

import signal
from contextlib import suppress

import psutil
import pytest

import stagestorm
from command import run, start, steady, write_plan
from processes import alive, command_of
from stagestorm.engine.health import HealthCheck
from stagestorm.record.problems import ProcessDied

WEB = """
services:
  web: {command: "{python} -m http.server {port} --bind 127.0.0.1 --directory {dir}", ready: /}
dependencies:
  web: {service: web, env: WEB_URL}
"""
LONG_OUTAGE = f"""{WEB}
target: {{function: "app:calls_its_dependency", actors: 1}}
load: {steady("20/s", "60s")}
faults: [{{name: hang, type: timeout, dependency: web, start: 1s, duration: 50s}}]
"""


@pytest.mark.long
@pytest.mark.cold
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_lifts_the_fault_and_saves_what_ran(tmp_path, number, code):
    running = start(tmp_path, LONG_OUTAGE)
    active = 'stagestorm_fault_active{fault="hang",run="out"} 1.0'
    running.until(lambda: active in running.metrics())
    running.process.send_signal(number)
    running.finish()
    assert (running.code, running.summary["verdict"]) == (code, "inconclusive")
    assert running.outcomes["ok"] > 0
    assert running.outcomes["unsent"] > 0
    assert list(running.table("events")["type"]) == ["fault.started", "fault.ended"]
    assert (running.out / "report.html").exists()


def is_rays_store(process):
    return any(program.endswith("/gcs_server") for program in command_of(process)[:1])


def test_a_signal_during_start_up_leaves_nothing(tmp_path):
    running = start(tmp_path, LONG_OUTAGE)
    running.until(lambda: any(map(is_rays_store, running.family)))
    running.process.send_signal(signal.SIGINT)
    assert running.finish().code == 130
    assert not running.out.exists()


@pytest.mark.long
def test_an_exception_of_our_own_leaves_no_process(tmp_path, monkeypatch):
    family, of_other_tests = set(), set(psutil.Process().children(recursive=True))

    def bug(*_):
        family.update(set(psutil.Process().children(recursive=True)) - of_other_tests)
        raise RuntimeError("a bug")

    monkeypatch.setattr(HealthCheck, "sample", bug)
    with pytest.raises(ExceptionGroup):
        stagestorm.run(write_plan(tmp_path, LONG_OUTAGE) / "plan.yaml", out=tmp_path / "out")
    assert len(family) > 5
    assert alive(family) == []


@pytest.mark.long
@pytest.mark.cold
def test_a_dead_actor_loses_its_requests_and_rules_out_a_pass(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{function: "app:forks_and_exits_at_fifty"}}
        cases: ["{{request_id}}"]
        load: {steady("100/s", "3s")}
        expect: [error_rate < 90%]
        """,
    )
    assert (done.code, set(done.outcomes)) == (3, {"ok", "lost"})
    assert set(map(type, done.manifest.problems)) == {ProcessDied}
    with suppress(psutil.NoSuchProcess):
        assert alive([psutil.Process(int((tmp_path / "orphan").read_text()))]) == []


@pytest.mark.long
@pytest.mark.cold
def test_a_dead_locust_worker_is_not_the_targets_failure(tmp_path):
    running = start(tmp_path, f"target: {{function: 'app:echo'}}\nload: {steady('100/s', '8s')}")
    running.until(running.answered)
    running.member("stagestorm.load.worker").kill()
    assert running.finish().code == 3
    assert running.outcomes["unsent"] > 0
    assert "locust-0 died" in running.summary["reasons"][0]


@pytest.mark.long
def test_a_fault_on_a_dependency_that_the_target_ignores_is_inconclusive(tmp_path):
    done = run(
        tmp_path,
        f"""{WEB}
target: {{function: "app:echo", actors: 1}}
load: {steady("20/s", "2s")}
faults: [{{type: disconnect, dependency: web, start: 1s, duration: 1s}}]
""",
    )
    assert (done.code, done.outcomes) == (3, {"ok": 40})
    assert "met no traffic" in done.summary["reasons"][0]
