"""Real runs of tasks that fail or hang in ways of which Locust itself says nothing."""

import pytest

from command import run

pytestmark = pytest.mark.long

SERVER = """
import sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hang":
            time.sleep(60)
        if self.path == "/slow":
            time.sleep(0.6)
        self.send_response(503 if self.path == "/down" else 200)
        if self.path == "/cut":
            self.send_header("Content-Length", "99")
        self.end_headers()
        self.wfile.write(b"Sorry" if self.path == "/down" else b'{"hits": []}')
        if self.path == "/stalls":
            time.sleep(60)

# All the users connect at once, and one that finds the queue full tries again a second later.
ThreadingHTTPServer.request_queue_size = 256
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
PLAN = """
services: {web: {command: "{python} server.py {port}", ready: /}}
target: {timeout: 2s}
load: {locustfile: locustfile.py, users: USERS, service: web, duration: 2s}
"""
PREAMBLE = """
from contextlib import suppress
import locust, gevent.pool, requests

@locust.events.request.add_listener
def _(name, **_):
    if name == "rescheduled":
        raise locust.exception.RescheduleTask
"""
USER = """
class User{number}(locust.{kind}):
    wait_time = locust.constant(0.2)

    @locust.task
    def work(self):
        name = {name!r}
        {task}
"""
CAUGHT = "with self.client.get({!r}, name=name, catch_response=True, stream={}) as r: {}".format
EMPTY = "assert self.client.get('/', name=name).json()['hits']"
DOWN = "assert self.client.get('/down', name=name).status_code == 200"
FIRE = "locust.events.request.fire(request_type='', name=name, response_time=1, response_length=0"
OUTER = "with self.client.get({!r}, name={!r}, catch_response=True) as outer:\n ".format
HANDS_ON = "\n try: {}\n except Exception as error: r.failure(error)".format
BLOCKLESS = "self.client.get({!r}, name=name, catch_response=True)".format
BLOCKLESS_DOWN = f"assert {BLOCKLESS('/down')}.status_code == 200"
BLOCKLESS_EMPTY = f"assert {BLOCKLESS('/')}.json()['hits']"
TASKS = {
    "stalls": (CAUGHT("/stalls", True, "r.content"), "timeout"),
    "streams": (CAUGHT("/", True, "r.content"), "ok"),
    "not-json": (CAUGHT("/down", False, "r.json()"), "error"),
    "not-200": (CAUGHT("/down", False, "assert r.status_code == 200"), "error"),
    "empty-in-block": (CAUGHT("/", False, "assert r.json()['hits']"), "wrong"),
    "empty": (EMPTY, "wrong"),
    "no-key": ("self.client.get('/', name=name).json()['count']", "error"),
    "down": (DOWN, "error"),
    "renamed": ("with self.client.rename_request(name): self.client.get('/hang')", "timeout"),
    "left-out": (CAUGHT("/down", False, "raise locust.exception.RescheduleTask"), None),
    "caught": (f"with suppress(ValueError):\n {CAUGHT('/down', False, 'r.json()')}", "error"),
    "stops-down": (CAUGHT("/down", False, "raise locust.exception.StopUser"), "error"),
    "stops-well": (CAUGHT("/", False, "raise locust.exception.StopUser"), "ok"),
    "before-finally": (
        "try:\n "
        + CAUGHT("/", False, "assert r.json()['hits']")
        + "\nfinally: self.client.get('/', name='tidies')",
        "wrong",
    ),
    "down-before-finally": (f"try: {DOWN}\nfinally: self.client.get('/', name='tidies')", "error"),
    "empty-before-finally": (
        f"try: {EMPTY}\nfinally: self.client.get('/down', name='fails')",
        "wrong",
    ),
    "finally-in-block": (
        "self.client.get('/down', name='fails')\n"
        + CAUGHT("/", False, "\n try: assert r.json()['hits']")
        + "\n finally: self.client.get('/down', name='fails')",
        "wrong",
    ),
    "retried": (f"try: self.client.get('/', name='tidies'); 1 / 0\nexcept: {EMPTY}", "wrong"),
    "down-within": (OUTER("/", "tidies") + DOWN, "error"),
    "down-block-within": (
        OUTER("/", "tidies") + CAUGHT("/down", False, "assert r.status_code == 200"),
        "error",
    ),
    "empty-block-within": (
        OUTER("/down", "fails") + CAUGHT("/", False, "assert r.json()['hits']"),
        "wrong",
    ),
    "tidies": ("pass", "ok"),
    "fails": ("pass", "error"),
    "hands-on-assert": (CAUGHT("/", False, HANDS_ON("assert r.json()['hits']")), "wrong"),
    "hands-on-no-key": (CAUGHT("/", True, HANDS_ON("r.json()['count']")), "wrong"),
    "hands-on-cut": (CAUGHT("/cut", True, HANDS_ON("r.content")), "error"),
    "response-error": (CAUGHT("/", False, "raise locust.exception.ResponseError('no')"), "wrong"),
    "blockless": (BLOCKLESS("/"), "ok"),
    "blockless-down": (BLOCKLESS_DOWN, "error"),
    "blockless-empty": (BLOCKLESS_EMPTY, "wrong"),
    "second-blockless": (
        f"self.client.get('/down', name='fails', catch_response=True)\n{BLOCKLESS_EMPTY}",
        "wrong",
    ),
    "second-blockless-down": (
        f"self.client.get('/', name='tidies', catch_response=True)\n{BLOCKLESS_DOWN}",
        "error",
    ),
    "blockless-within": (OUTER("/", "tidies") + BLOCKLESS_DOWN, "error"),
    "blockless-before": (
        "self.client.get('/down', name='fails', catch_response=True)\n"
        + CAUGHT("/", False, "assert r.json()['hits']"),
        "wrong",
    ),
    "blocks-come-later": (
        f"first, second = {BLOCKLESS('/')}, self.client.get('/down', name='tidies', "
        "catch_response=True)\n"
        "with first: raise locust.exception.ResponseError('no')\n"
        "with second: second.success()",
        "wrong",
    ),
    "down-within-a-success": (OUTER("/", "tidies") + f"outer.success(); {DOWN}", "error"),
    "finally-in-a-success": (
        "self.client.get('/down', name='fails')\n"
        + CAUGHT("/", False, "\n try: r.success(); assert r.json()['hits']")
        + "\n finally: self.client.get('/', name='tidies')",
        "wrong",
    ),
    "except-in-a-failure": (
        "self.client.get('/', name='tidies')\n"
        + CAUGHT("/down", False, HANDS_ON("assert r.status_code == 200"))
        + "; self.client.get('/', name='tidies'); raise",
        "error",
    ),
    "spawned": (f"def one(): {EMPTY}\ngevent.spawn(one).join()", "wrong"),
    "mapped": (f"def one(_): {EMPTY}\ngevent.pool.Pool(2).map(one, [1])", "wrong"),
    "gave-up": ("with gevent.Timeout(0.3, False): self.client.get('/hang', name=name)", "error"),
    "cut": ("with self.rest('GET', '/cut', name=name): pass", "error"),
    "rescheduled": ("self.client.get('/down', name=name)", "error"),
    "no-exception": (f"{FIRE}, exception='')", "ok"),
}


def run_tasks(folder, tasks, kind="HttpUser", more="", plan=PLAN):
    users = (
        USER.format(number=number, kind=kind, name=name, task=task.replace("\n", "\n        "))
        for number, (name, task) in enumerate(tasks.items())
    )
    (folder / "locustfile.py").write_text(PREAMBLE + "".join(users) + more)
    (folder / "server.py").write_text(SERVER)
    return run(folder, plan.replace("USERS", str(len(tasks))))


@pytest.mark.parametrize("kind", ["HttpUser", "FastHttpUser"])
def test_each_request_has_one_outcome_under_its_own_name(tmp_path, kind):
    done = run_tasks(tmp_path, {name: task for name, (task, _) in TASKS.items()}, kind)
    seen = {
        name: [outcome for outcome, count in tag["outcomes"].items() if count]
        for name, tag in done.summary["tags"].items()
        if tag["scheduled"]
    }
    assert seen == {name: [outcome] for name, (_, outcome) in TASKS.items() if outcome}
    assert "unseen" not in done.stdout


@pytest.mark.parametrize(
    "task",
    [
        "self.client.get('/'); requests.get(self.host + '/hang')",
        "self.client.get('/stalls', stream=True).content",
    ],
)
def test_a_user_who_hangs_outside_locusts_sight_is_no_pass(tmp_path, task):
    done = run_tasks(tmp_path, {"hangs": task})
    assert (done.code, "may have gone unseen" in done.summary["reasons"][0]) == (3, True)


RAMPS_DOWN = """
class Shape(locust.LoadTestShape):
    def tick(self):
        return (1 if self.get_run_time() < 1.5 else 0), 10
"""


@pytest.mark.parametrize(
    ("task", "code"),
    [
        ("self.client.get('/'); requests.get(self.host + '/hang')", 3),
        ("self.client.get('/slow'); self.client.get('/hang')", 1),
    ],
)
def test_a_shape_that_stops_a_hanging_user_hides_nothing(tmp_path, task, code):
    plan = PLAN.replace("timeout: 2s", "timeout: 1s").replace("duration: 2s", "duration: 4s")
    assert run_tasks(tmp_path, {"hangs": task}, more=RAMPS_DOWN, plan=plan).code == code


def test_an_assert_on_requests_that_failed_openly_is_no_wrong_answer(tmp_path):
    task = "assert all(r.ok for r in gevent.pool.Pool(2).map(self.client.get, ['/down'] * 2))"
    assert set(run_tasks(tmp_path, {"down": task}).outcomes) == {"error"}


def test_nor_is_one_on_a_request_that_failed_just_after_the_end(tmp_path):
    tasks = {
        "late": OUTER("/", "in-time") + f"gevent.sleep(2.2); {DOWN}",
        "keeps-the-run-going": "gevent.sleep(1); self.client.get('/hang')",
    }
    done = run_tasks(tmp_path, tasks)
    assert (done.outcomes, "late" in done.summary["tags"]) == ({"ok": 1, "timeout": 1}, False)
