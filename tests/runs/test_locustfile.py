"""Real runs of locustfiles that know nothing of Stagestorm. None of them starts Ray."""

import pytest
from msgspec.structs import replace

from command import Command, run, write_plan
from stagestorm.record import problems

WEB = """
services:
  web: {command: "{python} -m http.server {port} --bind 127.0.0.1 --directory {dir}", ready: /}
"""
SHOPPER = """
from locust import FastHttpUser, HttpUser, LoadTestShape, constant, events, task

@events.init_command_line_parser.add_listener
def _(parser):
    parser.add_argument("--wanted", required=True)

@events.quitting.add_listener
def _(environment):
    open("counted", "w").write(str(environment.stats.total.num_requests))

class Browser(HttpUser):
    wait_time = constant(0.05)

    @task
    def look(self):
        with self.client.get("/", name="home", catch_response=True) as page:
            if page.status_code == 200 and self.environment.parsed_options.wanted not in page.text:
                page.failure("not the home page")

class Robot(FastHttpUser):
    wait_time = constant(0.05)

    @task
    def look(self):
        self.client.get("/?fast")
"""


def run_locustfile(folder, source, plan, *args):
    (folder / "locustfile.py").write_text(source)
    return run(folder, WEB + plan, *args)


@pytest.mark.long
def test_its_requests_are_recorded_and_judged_under_a_fault(tmp_path):
    done = run_locustfile(
        tmp_path,
        SHOPPER,
        """
load:
  {locustfile: locustfile.py, users: 4, service: web, duration: 6s, options: {wanted: Directory}}
faults: [{name: down, type: disconnect, dependency: target, start: 2s, duration: 1s}]
expect:
  - error_rate > 50% during down
  - p50(tag=home) < 1s
""",
    )
    assert (done.code, set(done.outcomes)) == (0, {"ok", "error"}), done.stdout
    # Locust also counts what its four users began in the moment after the end.
    assert 0 <= int((tmp_path / "counted").read_text()) - done.summary["scheduled"] <= 4
    assert (set(done.summary["tags"]), done.summary["loop"]) == ({"home", "/?fast"}, "closed")


@pytest.mark.long
def test_its_shape_class_sets_the_length_and_its_own_check_finds_wrong_answers(tmp_path):
    shape = """
class TwoSeconds(LoadTestShape):
    def tick(self):
        return (2, 10) if self.get_run_time() < 2 else None
"""
    plan = """
load: {locustfile: locustfile.py, service: web, duration: 10m, options: {wanted: Welcome}}
faults:
  - {name: slow, type: latency, delay: 5ms, dependency: target, during: locust}
  - {type: latency, delay: 5ms, dependency: target, during: locust, every: 1m, duration: 1s}
"""
    done = run_locustfile(tmp_path, SHOPPER + shape, plan)
    assert done.code == 1
    assert done.summary["windows"]["slow"]["duration_s"] == done.summary["duration_s"]
    assert "cut short" not in done.stdout
    assert 1.9 < done.summary["duration_s"] < 20
    home = done.summary["tags"]["home"]
    assert home["outcomes"]["wrong"] == home["scheduled"] > 0
    assert "not the home page" in done.stdout


@pytest.mark.long
def test_requests_that_never_come_back_are_timeouts_though_locust_forgets_them(tmp_path):
    done = run_locustfile(
        tmp_path,
        SHOPPER,
        """
target: {timeout: 1s}
load:
  {locustfile: locustfile.py, users: 2, service: web, duration: 3s, options: {wanted: Directory}}
faults: [{name: hang, type: latency, delay: 60s, dependency: target, start: 1s, duration: 2s}]
expect: [max < 60s]
""",
    )
    assert (done.code, done.outcomes["timeout"]) == (1, 2)


PLAIN = """
import time, gevent
from locust import HttpUser, LoadTestShape, events, task

class Visitor(HttpUser):
    @task
    def browse(self):
        for _ in range(1000):
            self.client.get("/")
            events.request.fire(request_type="", name="tokens", response_time=7, response_length=0)
            time.sleep(0.1)
"""
SOON = "events.test_start.add_listener(lambda environment: gevent.spawn_later(0.5, {}))".format
BRIEFLY = "load: {locustfile: locustfile.py, users: 2, service: web, duration: 2s}"


@pytest.mark.long
def test_a_task_that_outlasts_the_load_adds_no_requests_and_no_doubt(tmp_path):
    done = run_locustfile(tmp_path, PLAIN, f"target: {{timeout: 2s}}\n{BRIEFLY}")
    assert (done.code, done.summary["qps"] <= 20) == (0, True)
    assert "Left out as custom metrics, not requests: tokens." in done.stdout + done.stderr


MISHAPS = """
    def on_stop(self): {}['token']

class Stranger(Visitor):
    def on_start(self): {}['token']

class Waiter(HttpUser):
    @task
    def wait_for_good(self):
        gevent.event.Event().wait()

events.test_start.add_listener(lambda **_: 1 / 0)

@events.quitting.add_listener
def _(environment): environment.process_exit_code = 1
"""


@pytest.mark.long
def test_a_locustfile_that_did_not_run_as_it_was_meant_to_never_passes(tmp_path):
    plan = f"target: {{timeout: 1s}}\n{BRIEFLY}".replace("users: 2", "users: 3")
    done = run_locustfile(tmp_path, PLAIN + MISHAPS, plan)
    assert done.code in (1, 3)
    assert {replace(problem, log=None) for problem in done.manifest.problems} == {
        problems.UsersDied(1, in_on_start=True),
        problems.UsersDied(1),
        problems.UsersStuck(1),
        problems.LocustfileRaised(),
        problems.LocustfileExitCode(1),
    }


@pytest.mark.long
def test_one_that_ends_the_run_itself_is_inconclusive(tmp_path):
    done = run_locustfile(tmp_path, PLAIN + SOON("environment.runner.quit"), BRIEFLY)
    assert (done.code, *map(type, done.manifest.problems)) == (3, problems.LocustfileEndedRun)


@pytest.mark.long
def test_a_busy_locust_process_is_not_blamed_on_the_target(tmp_path):
    hog = """
class Hog(HttpUser):
    @task
    def think(self):
        until = time.monotonic() + 0.2
        while time.monotonic() < until:
            pass
"""
    done = run_locustfile(tmp_path, PLAIN + hog, f"{BRIEFLY}\nexpect: [max < 150ms]")
    assert done.summary["expectations"][0]["verdict"] == "inconclusive"


@pytest.mark.long
def test_check_refuses_a_locustfile_that_cannot_be_run(tmp_path):
    (tmp_path / "locustfile.py").write_text(SHOPPER)
    write_plan(tmp_path, "load: {locustfile: locustfile.py, users: 1, options: {wonted: 1}}")
    refused = Command(tmp_path, "check", "plan.yaml").finish()
    assert (refused.code, "requires --wanted" in refused.stderr) == (2, True)
    assert "plan.yaml:1: load.options.wonted: the locustfile has no such" in refused.stderr
