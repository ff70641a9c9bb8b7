"""Real runs of locustfiles that know nothing of Stagestorm. None of them starts Ray."""

import pytest

from command import Command, run, write_plan

WEB = """
services:
  web: {command: "{python} -m http.server {port} --bind 127.0.0.1 --directory {dir}", ready: /}
"""
SHOPPER = """
from locust import FastHttpUser, HttpUser, LoadTestShape, constant, events, task

@events.init_command_line_parser.add_listener
def _(parser):
    parser.add_argument("--wanted", default="Directory")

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
load: {locustfile: locustfile.py, users: 4, service: web, duration: 6s}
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
    source = SHOPPER.replace('"Directory"', '"Welcome"') + shape
    plan = """
load: {locustfile: locustfile.py, service: web, duration: 10m}
faults:
  - {name: slow, type: latency, delay: 5ms, dependency: target, during: locust}
  - {type: latency, delay: 5ms, dependency: target, during: locust, every: 1m, duration: 1s}
"""
    done = run_locustfile(tmp_path, source, plan)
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
load: {locustfile: locustfile.py, users: 2, service: web, duration: 3s}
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
            time.sleep(0.1)
"""
SOON = "events.test_start.add_listener(lambda environment: gevent.spawn_later(0.5, {}))".format
BRIEFLY = "load: {locustfile: locustfile.py, users: 2, service: web, duration: 2s}"


@pytest.mark.long
def test_a_task_that_outlasts_the_load_adds_no_requests_and_no_doubt(tmp_path):
    done = run_locustfile(tmp_path, PLAIN, f"target: {{timeout: 2s}}\n{BRIEFLY}")
    assert (done.code, done.summary["qps"] <= 20) == (0, True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("    def on_start(self): {}['token']", "2 users die in on_start"),
        ("    def on_stop(self): {}['token']", "2 users die of an exception"),
        (SOON("lambda: 1 / 0"), "exception outside a task"),
        ("events.test_start.add_listener(lambda **_: 1 / 0)", "exception outside a task"),
        ("class Bad(LoadTestShape):\n    def tick(self): return 1 / 0", "outside a task"),
        (SOON("environment.runner.quit"), "ended the run itself"),
        (
            "@events.quitting.add_listener\n"
            "def _(environment): time.sleep(2); environment.process_exit_code = 1",
            "set its exit code to 1",
        ),
    ],
)
def test_a_locustfile_that_did_not_run_as_it_was_meant_to_never_passes(tmp_path, more, said):
    done = run_locustfile(tmp_path, PLAIN + more, BRIEFLY)
    assert (done.code in (1, 3), said in " ".join(done.summary["reasons"])) == (True, True)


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
@pytest.mark.parametrize(
    ("source", "said"),
    [
        (SHOPPER, "Browser has no host"),
        (SHOPPER + "    host = 'https://shop.invalid'", "--allow-host shop.invalid"),
        ("import lokust", "No module named 'lokust'"),
    ],
)
def test_a_locustfile_that_cannot_be_run_is_refused(tmp_path, source, said):
    (tmp_path / "locustfile.py").write_text(source)
    write_plan(tmp_path, "load: {locustfile: locustfile.py, users: 1}")
    refused = Command(tmp_path, "check", "plan.yaml").finish()
    assert (refused.code, said in refused.stderr) == (2, True)
