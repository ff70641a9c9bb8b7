"""What a Locust worker makes of locustfiles. They all run at once, against one server."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from locustfiles import run_all
from stagestorm.load.control import LocustfileJob
from stagestorm.plan.schedule import Locustfile
from stagestorm.record import problems

pytestmark = pytest.mark.long


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hang":
            self.server.over.wait()
        time.sleep({"/slow": 0.6, "/ask": 0.2}.get(self.path, 0))
        with suppress(ConnectionError):
            self.send_response(503 if self.path.startswith("/down") else 200)
            if self.path == "/cut":
                self.send_header("Content-Length", "99")
            self.end_headers()
            for _ in range(3 * (self.path == "/tokens")):
                time.sleep(0.1)
                self.wfile.write(b" ")
            self.wfile.write(b"Sorry" if self.path == "/down" else b'{"hits": []}')
        if self.path == "/stalls":
            self.server.over.wait()

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    # All the users connect at once, and one that finds the queue full tries again a second later.
    request_queue_size = 1024
    over = threading.Event()


PREAMBLE = """
from contextlib import suppress
import locust, gevent.pool, requests, threading, time
from locust import events

def fire(name, value, exception=None):
    events.request.fire(
        request_type="ANY", name=name, response_time=value, response_length=0, exception=exception
    )

def since(start):
    return (time.perf_counter() - start) * 1000

def counts():
    for value in (0, 1, 3, 57, 150, 40000):
        fire(f"metric-{value}", value)

@locust.events.request.add_listener
def _(name, **_):
    if name == "rescheduled":
        raise locust.exception.RescheduleTask
"""
USER = """
class User{number}(locust.{kind}):
    wait_time = locust.constant(60)

    @locust.task
    def work(self):
        name, start = {name!r}, time.perf_counter()
        {task}
"""
CAUGHT = "with self.client.get({!r}, name=name, catch_response=True, stream={}) as r: {}".format
EMPTY = "assert self.client.get('/', name=name).json()['hits']"
DOWN = "assert self.client.get('/down', name=name).status_code == 200"
OUTER = "with self.client.get({!r}, name={!r}, catch_response=True) as outer:\n ".format
HANDS_ON = "\n try: {}\n except Exception as error: r.failure(error)".format
BLOCKLESS = "self.client.get({!r}, name=name, catch_response=True)".format
BLOCKLESS_DOWN = f"assert {BLOCKLESS('/down')}.status_code == 200"
BLOCKLESS_EMPTY = f"assert {BLOCKLESS('/')}.json()['hits']"
GET = "self.client.get({!r}, name=name)".format
RAW = "requests.get(self.host + {!r}, stream=True)".format
FAILS = "self.client.get('/down', name='fails')"
TIDIES = "self.client.get('/', name='tidies')"
MEASURED = "with events.request.measure('ANY', name):"
TASKS = {
    "streams": (CAUGHT("/", True, "r.content"), "ok"),
    "not-json": (CAUGHT("/down", False, "r.json()"), "error"),
    "not-200": (CAUGHT("/down", False, "assert r.status_code == 200"), "error"),
    "empty-in-block": (CAUGHT("/", False, "assert r.json()['hits']"), "wrong"),
    "empty": (EMPTY, "wrong"),
    "no-key": ("self.client.get('/', name=name).json()['count']", "error"),
    "down": (DOWN, "error"),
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
    "no-exception": ("time.sleep(0.01); fire(name, since(start), exception='')", "ok"),
    "earlier": (f"r = {GET('/')}\n{FAILS}\nassert r.json()['hits']", "wrong"),
    "earlier-text": (f"text = {GET('/')}.text\nr = {FAILS}\nassert 'tea' in text", "wrong"),
    "earlier-reused": (
        f"r = {GET('/')}\ntext = r.text\nr = {FAILS}\nassert 'tea' in text",
        "wrong",
    ),
    "earlier-and-down": (
        f"text = {GET('/')}.text\nr = {FAILS}\nassert 'tea' in text and r.status_code == 200",
        "wrong",
    ),
    "earlier-in-block": (CAUGHT("/", False, f"{FAILS}; assert r.json()['hits']"), "wrong"),
    "earlier-in-failed-block": (
        f"r = {GET('/')}\n" + OUTER("/down", "fails") + "assert r.json()['hits']",
        "wrong",
    ),
    "earlier-in-rest": (
        f"r = {GET('/')}\nwith self.rest('GET', '/down-json', name='fails'): assert not r.text",
        "wrong",
    ),
    "outer-in-inner": (
        CAUGHT("/", False, "\n " + OUTER("/down", "fails") + " assert r.json()['hits']"),
        "wrong",
    ),
    "one-of-many": (
        f"rs = [{GET('/')}, {FAILS}]\nassert all('tea' in r.text for r in rs)",
        "wrong",
    ),
    "rebound-in-finally": (
        f"r = {GET('/')}\ntry: assert r.json()['hits']\nfinally: r = {FAILS}",
        "wrong",
    ),
    "hidden-by-finally": (f"try: {EMPTY}\nfinally: {FAILS}.json()", "wrong"),
    "caught-outside-block": (
        "with suppress(AssertionError):\n " + CAUGHT("/", False, "assert r.json()['hits']"),
        "wrong",
    ),
    "second-down": (f"r = {TIDIES}\nr = {GET('/down')}\nassert r.status_code == 200", "error"),
    "first-down": (f"r = {GET('/down')}\n{TIDIES}\nassert 'tea' in r.text", "error"),
    "parsed-down": (
        f"{TIDIES}\nr = {GET('/down-json')}\ndata = r.json()\nassert data['hits']",
        "error",
    ),
    "helper-down": (f"def check(r): assert r.status_code == 200\ncheck({GET('/down')})", "error"),
    "kept-down": (f"self.r = {GET('/down')}\n{TIDIES}\nassert self.r.status_code == 200", "error"),
    "raised-down": (f"r = {GET('/down')}\nif r.status_code > 200: raise AssertionError", "error"),
    "annotated-down": (
        f"r = {GET('/down-json')}\ndata: dict = r.json()\nassert data['hits']",
        "error",
    ),
    "then-stops": (
        f"try: {EMPTY}\nexcept AssertionError: raise locust.exception.StopUser",
        "wrong",
    ),
    "down-then-stops": (
        f"try: {DOWN}\nexcept AssertionError: raise locust.exception.StopUser",
        "error",
    ),
    "grouped": (
        f"try: {EMPTY}\nexcept AssertionError as e: all = [e]\nraise ExceptionGroup('', all)",
        "wrong",
    ),
    "fires-its-text": (
        f"try: assert {RAW('/')}.json()['hits']\n"
        "except Exception as error: fire(name, since(start), str(error))",
        "wrong",
    ),
    "measured": (f"{MEASURED} assert {RAW('/')}.json()['hits']", "wrong"),
    "measured-down": (f"{MEASURED} r = {RAW('/down')}; assert r.ok", "error"),
    "block-after-except": (
        f"r = {BLOCKLESS('/')}\ntry: 1 / 0\nexcept: {TIDIES}\nwith r: r.failure('no')",
        "wrong",
    ),
}


TIMEOUTS = {
    "stalls": CAUGHT("/stalls", True, "r.content"),
    "renamed": "with self.client.rename_request(name): self.client.get('/hang')",
}
FIRST_TOKEN = f"r = {RAW('/tokens')}; r.raw.read(1); first = since(start)\n"
TOTAL = "r.raw.read(); total = since(start)\n"
# Each is one request of at least 200 ms, among metrics.
WITH_METRICS = {
    "after": f"{GET('/ask')}; counts(); fire('total', since(start))",
    "before": f"counts(); {GET('/ask')}",
    "after-a-sleep": f"{GET('/ask')}; time.sleep(0.3); fire('tokens', 150)",
    "in-block": CAUGHT("/ask", False, "counts(); fire('total', since(start))"),
    "streamed": CAUGHT("/tokens", True, "r.content; fire('total', since(start)); counts()"),
    "after-a-stream": CAUGHT("/tokens", True, "r.content") + "\nfire('total', since(start))",
    "pooled": f"gevent.spawn(lambda: {GET('/ask')}).join(); fire('total', since(start)); counts()",
    "custom": f"{RAW('/ask')}; fire(name, since(start)); counts()",
    "custom-last": f"{RAW('/ask')}; total = since(start); counts(); fire(name, total)",
    # The count, read as a time, starts in the middle of the sleep, however busy the machine is.
    "custom-after-a-larger-count": "time.sleep(1); start = time.perf_counter()\n"
    f"{RAW('/ask')}; total = since(start); fire('tokens', total + 500); fire(name, total)",
    "custom-measured": f"{MEASURED} {RAW('/ask')}\ncounts()",
    "custom-closes": f"{RAW('/ask')}; total = since(start); time.sleep(0.05); fire(name, total)",
    "custom-blocks": "gevent.monkey.get_original('time', 'sleep')(0.2)\n"
    "fire('ttft', 120); fire(name, since(start))",
    "ttft-at-once": f"{FIRST_TOKEN}fire('ttft', first); {TOTAL}fire(name, total); counts()",
    "ttft-at-the-end": f"{FIRST_TOKEN}{TOTAL}fire('ttft', first); fire(name, total); counts()",
}
CUSTOM = {
    "broke": f"{FIRST_TOKEN}fire('ttft', first); {TOTAL}fire(name, total, OSError()); counts()",
    "refused": "fire(name, 0, OSError())",
    "beside-http": f"{TIDIES}; start = time.perf_counter(); {RAW('/')}; fire(name, since(start))",
    "first": f"{RAW('/')}; fire(name, since(start))\n"
    f"start = time.perf_counter(); {RAW('/')}; fire('second', since(start))",
    "untimed": f"{RAW('/')}; fire(name, 0)",
    "streamed-blockless": "self.client.get('/tokens', name=name, stream=True).content; counts()",
    "gauge": "time.sleep(0.1); fire(name, 7)",
}
HANGS = f"{TIDIES}; {RAW('/hang')}"
RAMPS_DOWN = """
answered_at = []
events.request.add_listener(lambda **_: answered_at.append(time.monotonic()))

class Shape(locust.LoadTestShape):
    def tick(self):
        if not answered_at or time.monotonic() - answered_at[0] < 1.2:
            return 1, 10
        return (0, 10) if self.runner.user_count else None
"""
ENDED = """
ended, done = gevent.event.Event(), gevent.event.Event()
events.test_stopping.add_listener(lambda **_: ended.set())
"""
UNTIL_DONE = """
class UntilDone(locust.LoadTestShape):
    def tick(self):
        busy = any(user.args[0]._state != "waiting" for user in self.runner.user_greenlets)
        users = self.runner.environment.parsed_options.num_users
        return (users, users) if busy or not self.runner.shape_last_tick else None
"""
SOON = "events.test_start.add_listener(lambda environment: gevent.spawn_later(0.5, {}))".format
LOG = "locust-0.log"
RAISED = problems.LocustfileRaised(log=LOG)
MISHAPS = {
    "    def on_start(self): {}['token']": problems.UsersDied(1, in_on_start=True, log=LOG),
    "    def on_stop(self): {}['token']": problems.UsersDied(1, log=LOG),
    SOON("lambda: 1 / 0"): RAISED,
    SOON("threading.Thread(target=lambda: 1 / 0).start"): RAISED,
    "events.test_start.add_listener(lambda **_: 1 / 0)": RAISED,
    "class Bad(locust.LoadTestShape):\n    def tick(self): return 1 / 0": RAISED,
    "@events.request.add_listener\ndef _(response, **_): assert response.json()['hits']": RAISED,
    "@events.quitting.add_listener\n"
    "def _(environment): time.sleep(2); environment.process_exit_code = 1": (
        problems.LocustfileExitCode(1, log=LOG)
    ),
}
IN_A_SET = """
class Steps(locust.TaskSet):
    @locust.task
    def step(self): self.client.get('/down')
    def on_stop(self): assert False
User0.tasks = [Steps]
"""
LOOSE_ASSERTS = {
    "no-request": ("assert False", ""),
    "on_start": ("pass", "    def on_start(self): assert self.client.get('/').json()['hits']"),
    "on_start-then-stops": (
        "pass",
        "    def on_start(self):\n        try: assert False\n"
        "        except AssertionError: raise locust.exception.StopUser",
    ),
    "on_stop": (FAILS, "    def on_stop(self): assert False"),
    "task-set's-on_stop": ("pass", IN_A_SET),
    "earlier-task": (
        f"{FAILS}; assert 'tea' in self.text",
        "    def on_start(self): self.text = self.client.get('/').text",
    ),
}
OWN_OPTIONS = """
import argparse, sys
@events.init_command_line_parser.add_listener
def _(parser):
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--key", required=True, env_var="PATH")
    parser.add_argument("--max_tokens", type=int)
    parser.add_argument("--mode", choices=["chat", "embed"])
    parser.add_argument("--stream", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--header", action="append")
    parser.add_argument("--sizes", type=int, nargs="+")

@events.init.add_listener
def _(environment, **_):
    o = environment.parsed_options
    print(o.model, o.max_tokens + 1, o.stream, o.chat, o.header, o.sizes, file=sys.stderr)
"""
GOOD_OPTIONS = {
    "--model": "-x y",
    "max-tokens": "7",
    "stream": "false",
    "chat": "true",
    "header": ["a", "b"],
    "sizes": ["1", "2"],
}
BAD_OPTIONS = {"streem": "x", "max_tokens": "many", "mode": ["a", "b"], "chat": "2", "host": "x"}


def scenario(tasks, more="", kind="HttpUser", **settings):
    tasks = {"task": tasks} if isinstance(tasks, str) else tasks
    users = (
        USER.format(
            number=number,
            kind=kind,
            name=name,
            task=task.replace("\n", "\n" + " " * 8),
        )
        for number, (name, task) in enumerate(tasks.items())
    )
    return PREAMBLE + "".join(users) + more, {"users": len(tasks), **settings}


def once(tasks, more="", **settings):
    """It lasts until each user has run its task, however busy the machine is."""
    return scenario(tasks, more + UNTIL_DONE, timeout_s=50, duration_s=50, **settings)


EACH_TASK = {name: task for name, (task, _) in TASKS.items()}
KINDS = ["HttpUser", "FastHttpUser"]
SCENARIOS = {
    **{kind: once(EACH_TASK, kind=kind) for kind in KINDS},
    **{f"{kind}-timeouts": scenario(TIMEOUTS, kind=kind) for kind in KINDS},
    "metrics": once(WITH_METRICS, "    def on_start(self): counts()"),
    "custom": once(CUSTOM),
    "made-up": once("fire(name, 0.01)", kind="User"),
    "hangs": scenario(HANGS),
    "stalls": scenario("self.client.get('/stalls', stream=True).content"),
    "stopped-unseen": scenario(HANGS, RAMPS_DOWN, timeout_s=1, duration_s=40),
    "stopped": scenario(
        f"self.client.get('/slow'); {GET('/hang')}", RAMPS_DOWN, timeout_s=1, duration_s=40
    ),
    "all-down": once(
        "assert all(r.ok for r in gevent.pool.Pool(2).map(self.client.get, ['/down'] * 2))"
    ),
    "late": scenario(
        {
            "late": OUTER("/", "in-time") + f"gevent.sleep(2.2); {DOWN}",
            "keeps-the-run-going": "gevent.sleep(1); self.client.get('/hang')",
        }
    ),
    "endless": scenario(f"while True: {BLOCKLESS('/')}; time.sleep(0.1)", timeout_s=0.5),
    "quits": scenario(TIDIES, SOON("environment.runner.quit"), duration_s=50),
    "good-options": once(TIDIES, OWN_OPTIONS, options=GOOD_OPTIONS),
    "bad-options": scenario(TIDIES, OWN_OPTIONS, options=BAD_OPTIONS),
    "no-host": scenario(TIDIES, host=None),
    "far-host": scenario(TIDIES, "    host = 'https://shop.invalid'", host=None),
    "no-module": scenario(TIDIES, "import lokust"),
    **{more: once(TIDIES, more) for more in MISHAPS},
    **{name: once(*parts) for name, parts in LOOSE_ASSERTS.items()},
    "after-the-end": scenario(
        {
            "late": f"ended.wait(); time.sleep(0.01)\ntry: {EMPTY}\nfinally: done.set()",
            "keeps-the-run-going": "done.wait()",
        },
        ENDED,
        timeout_s=40,
    ),
}


def order(path, host, users, timeout_s=2, duration_s=2, options=None):
    file = Locustfile(str(path), users, None, duration_s, options or {})
    return LocustfileJob(file, timeout_s, host, {}, [], [], seed=0, needed_s=0, dry_run=False)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, scripts = tmp_path_factory.mktemp("locustfiles"), {}
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for number, (name, (source, settings)) in enumerate(SCENARIOS.items()):
            (path := folder / f"locustfile{number}.py").write_text(source)
            scripts[name] = order(
                path, **{"host": f"http://127.0.0.1:{server.server_port}", **settings}
            )
        try:
            timed = {name for name, (source, _) in SCENARIOS.items() if UNTIL_DONE not in source}
            return run_all(folder, scripts, quiet=timed)
        finally:
            server.over.set()
            server.shutdown()


@pytest.mark.parametrize("kind", KINDS)
def test_each_request_has_one_outcome_under_its_own_name(ran, kind):
    expected = {name: {outcome} for name, (_, outcome) in TASKS.items() if outcome}
    assert ran[kind].outcomes_by_name == expected
    timeouts = ran[f"{kind}-timeouts"]
    assert timeouts.outcomes_by_name == {name: {"timeout"} for name in TIMEOUTS}
    assert ran[kind].problems == timeouts.problems == []
    repeated = {name for name, rows in ran[kind].rows.items() if len(rows) > 1}
    assert repeated == {"tidies", "fails"}


@pytest.mark.parametrize("where", [*LOOSE_ASSERTS, "after-the-end"])
def test_a_failed_assert_is_a_wrong_answer_wherever_it_is(ran, where):
    wrong = [row for rows in ran[where].rows.values() for row in rows if row.outcome == "wrong"]
    assert wrong
    assert all(
        row.due_s < ran[where].duration_s and "locustfile" in row.detail.got for row in wrong
    )


def test_an_assert_on_requests_that_failed_openly_is_no_wrong_answer(ran):
    assert set(ran["all-down"].outcomes) == {"error"}


def test_nor_is_one_on_a_request_that_failed_just_after_the_end(ran):
    assert (ran["late"].outcomes, "late" in ran["late"].rows) == ({"ok": 1, "timeout": 1}, False)


def test_a_custom_metric_is_no_request(ran):
    assert ran["metrics"].outcomes_by_name == {name: {"ok"} for name in WITH_METRICS}
    assert min(row.latency_ms for rows in ran["metrics"].rows.values() for row in rows) >= 200
    assert "not a request: 'ttft'" in ran["metrics"].log


def test_a_custom_clients_requests_count(ran):
    ok = {*CUSTOM, "tidies", "second"} - {"gauge"}
    expected = {name: {"ok"} for name in ok} | {"broke": {"error"}, "refused": {"error"}}
    assert ran["custom"].outcomes_by_name == expected


def test_so_do_events_with_no_wait_if_the_file_has_nothing_else(ran):
    assert ran["made-up"].outcomes_by_name == {"task": {"ok"}}


def test_a_task_that_never_ends_does_not_keep_its_rows_to_the_end(ran):
    assert ran["endless"].reports > 1


@pytest.mark.parametrize("how", ["hangs", "stalls"])
def test_a_user_who_hangs_outside_locusts_sight_is_a_problem(ran, how):
    assert ran[how].problems == [problems.UsersStuck(1)]


def test_a_shape_that_stops_a_hanging_user_hides_nothing(ran):
    assert ran["stopped-unseen"].problems == [problems.UsersStopped(1)]
    assert [row.outcome for row in ran["stopped"].rows["task"]] == ["timeout"]


@pytest.mark.parametrize("more", MISHAPS)
def test_a_locustfile_that_did_not_run_as_it_was_meant_to_is_a_problem(ran, more):
    assert MISHAPS[more] in ran[more].problems


def test_so_is_one_that_ends_the_run(ran):
    assert list(map(type, ran["quits"].problems)) == [problems.LocustfileEndedRun]


def test_the_file_gets_its_own_options(ran):
    assert "-x y 8 False True ['a', 'b'] [1, 2]" in ran["good-options"].log


def test_every_bad_option_is_refused_by_its_key(ran):
    assert ran["bad-options"].refusals == [
        "load.options: the locustfile requires --model. Set load.options: {model: VALUE}.",
        "load.options.streem: the locustfile has no such option. Did you mean 'stream'?",
        "load.options.max_tokens: argument --max_tokens: invalid int value: 'many'.",
        "load.options.mode: --mode takes one value, not a list.",
        "load.options.chat: --chat takes no value, so write true or false, not '2'.",
        "load.options.host: it is an option of Locust's, and only the file's own can be given.",
    ]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("no-host", "User0 has no host"),
        ("far-host", "--allow-host shop.invalid"),
        ("no-module", "No module named 'lokust'"),
    ],
)
def test_a_locustfile_that_cannot_be_run_is_refused(ran, how, said):
    (refusal,) = ran[how].refusals
    assert said in refusal
