"""Kinds of target that a user's package adds, starting with the example in examples/target-kind."""

import json
import pickle
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from aiohttp import web

from command import Command
from setup_errors import keys_of
from stagestorm.errors import SetupError
from stagestorm.outcomes import Outcome
from stagestorm.plan.loader import load_plan
from stagestorm.record.events import LOOP_BLOCKED
from stagestorm.targets.base import ServerRoute
from warm_ray import Loan

EXAMPLE = Path(__file__).parents[2] / "examples" / "target-kind"
LOAD = {"phases": [{"rate": "1/s", "duration": "10s"}]}
URL = "http://127.0.0.1:9/chat"

OWN_KINDS = """
import contextlib, os, time
from stagestorm.plugins import Answer, Model, OpenTarget, TargetKind

class Limits(Model):
    size: int = 1

class Calling(TargetKind):
    plan_key = "my-kind"
    handler: str
    limits: Limits = Limits()

    @property
    def references(self):
        return {("target", "my-kind", "handler"): self.handler}

    @property
    def variables(self):
        return ["MY_LOGIN"]

    @contextlib.asynccontextmanager
    async def open(self, context):
        yield Called(context.code["target", "my-kind", "handler"])

class Called(OpenTarget):
    def __init__(self, handler):
        self.handler = handler

    async def call(self, call):
        return Answer(self.handler(call.input))

class Returning(Calling):
    @contextlib.asynccontextmanager
    async def open(self, context):
        yield Returned(context.code["target", "my-kind", "handler"])

class Returned(Called):
    async def call(self, call):
        return self.handler(call.input)

class Unopened(TargetKind):
    plan_key = "my-kind"

class OpensNothing(Unopened):
    def open(self, context):
        return contextlib.nullcontext()
"""


def write_package(site, name, entry_points):
    """Python finds a package by its `.dist-info` folder on `sys.path`."""
    (info := site / f"{name.replace('-', '_')}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"{key} = {value}" for key, value in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[stagestorm.targets]", *lines]))


def write_example(site):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    write_package(site, project["name"], project["entry-points"]["stagestorm.targets"])
    shutil.copy(EXAMPLE / "websocket_target.py", site)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages, which holds the example."""
    write_example(site := tmp_path / "site")
    (site / "own_kinds.py").write_text(OWN_KINDS)
    monkeypatch.syspath_prepend(site)
    yield site
    for name in ("websocket_target", "own_kinds"):
        sys.modules.pop(name, None)


def problems_of(target, **more):
    with pytest.raises(SetupError) as refusal:
        load_plan({"target": target, "load": LOAD, **more})
    return {problem.key: problem.message for problem in refusal.value.problems}


def test_the_example_is_validated_and_pickles(site):
    loaded = load_plan(EXAMPLE / "plan.yaml")
    assert loaded.warnings == []
    plan = loaded.plan
    assert (plan.target.kind.field, plan.endpoint.service) == ("question", "chat")
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_the_example_connects_to_a_faults_proxy_in_the_servers_name(site, call):
    async def echo(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_json(await socket.receive_json())
        return socket

    called = call("websocket", {"url": URL}, echo, route=lambda port: ServerRoute(None, port))
    assert (called.result.output, called.seen[0].headers["Host"]) == (
        {"input": "hi"},
        "127.0.0.1:9",
    )


def test_its_mistakes_are_reported_together(site):
    found = problems_of(
        {"websoket": {"url": "http://example.test/", "feild": "q"}, "actors": 0},
        expect=["ttft_p95 < 1s", "peak_memory < 1GB"],
        faults=[{"type": "kill_actor", "start": "1s"}],
    )
    assert "'websocket'" in found["target", "websoket"]
    assert {key[-1] for key in found} == {"websoket", "feild", "url", "actors", 0, 1, "type"}


def test_a_package_is_imported_only_for_a_plan_that_names_its_kind(site):
    load_plan({"target": {"http": URL}, "load": LOAD})
    assert "websocket_target" not in sys.modules


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("mine", "absent:Kind", "of the package extra does not load: ModuleNotFoundError"),
        ("mine", "own_kinds:Absent", "does not load: AttributeError"),
        ("mine", "own_kinds:Called", "must name a subclass of TargetKind"),
        ("mine", "own_kinds:Calling", "must have plan_key = 'mine'"),
        ("http", "own_kinds:Calling", "by Stagestorm and by the package extra"),
        ("websocket", "own_kinds:Calling", "by the package extra and by the package websocket-"),
    ],
)
def test_a_bad_entry_point_stops_only_the_plans_that_use_it(site, key, value, said):
    write_package(site, "extra", {key: value})
    found = problems_of({key: URL})
    assert list(found) == [("target", key)]
    assert said in found["target", key]
    load_plan({"target": {"function": "app:answer"}, "load": LOAD})


def test_a_kind_cannot_take_the_name_of_a_shared_key(site):
    write_package(site, "extra", {"reply": "own_kinds:Calling"})
    found = problems_of({"function": "app:answer", "reply": "text"})
    assert list(found) == [("target", "reply")]
    assert "already a key of the target section" in found["target", "reply"]


def test_a_node_that_lacks_the_package_says_so(site):
    sent = pickle.dumps(load_plan(EXAMPLE / "plan.yaml").plan)
    sys.path.remove(str(site))
    with pytest.raises(SetupError, match="'websocket' is not installed here"):
        pickle.loads(sent)


def test_a_kind_that_runs_in_the_actors_is_faulted_and_watched(site, serve):
    write_package(site, "extra", {"my-kind": "own_kinds:Calling"})
    source = """
        def shout(text):
            until = time.thread_time() + 0.15
            while time.thread_time() < until: pass
            return fragile() if text == "break" else text.upper()
        def fragile(): return "fine"
    """
    served = serve(
        source,
        {"my-kind": {"handler": "app:shout"}},
        [{"input": "a", "expect": "A"}, {"input": "b", "expect": "b"}, "break"],
        faults=[{"type": "stage_error", "call": "app:fragile", "start": 0, "duration": "9s"}],
    )
    assert served.outcomes == [Outcome.OK, Outcome.WRONG, Outcome.ERROR]
    assert {e.subject for e in served.events if e.type == LOOP_BLOCKED} == {"my-kind"}


RESULTS = """
from stagestorm.plugins import Answer, Blocked, Failure
async def words(broken=False):
    yield "a"
    if broken: raise ConnectionError
    yield "b"
async def later(): return "ab"
"""


@pytest.mark.parametrize(
    ("result", "outcome", "kind"),
    [
        ("Answer(words())", Outcome.OK, None),
        ("Answer(later())", Outcome.OK, None),
        ("Answer(words(broken=True))", Outcome.ERROR, "ConnectionError"),
        ("Answer({'nested': words(broken=True)})", Outcome.ERROR, "ConnectionError"),
        ("Answer(KeyError())", Outcome.ERROR, "KeyError"),
        ("Blocked('guard', 'no', None)", Outcome.WRONG, "blocked_wrongly"),
        ("Failure(503, OSError('down'))", Outcome.ERROR, "503"),
        ("'ab'", Outcome.ERROR, "not_an_answer"),
        ("None", Outcome.ERROR, "not_an_answer"),
    ],
)
def test_whatever_its_call_returns_is_graded(site, serve, result, outcome, kind):
    write_package(site, "extra", {"my-kind": "own_kinds:Returning"})
    cases = [{"input": "q", "outcome": "ok", "expect": "ab"}]
    served = serve(f"{RESULTS}def f(_): return {result}", {"my-kind": {"handler": "app:f"}}, cases)
    assert (served.outcomes, served.kinds) == ([outcome], [kind])


def test_its_streams_are_timed(site, serve):
    write_package(site, "extra", {"my-kind": "own_kinds:Calling"})
    (reply,) = serve(RESULTS + "f = lambda _: words()", {"my-kind": {"handler": "app:f"}}).replies
    assert reply.exchange.first_token_ms is not None


def test_a_kind_that_is_not_installed_is_only_an_unknown_key(tmp_path):
    plan = {"target": {"mine": {}}, "before_run": "time:time", "load": LOAD}
    (tmp_path / "plan.yaml").write_text(json.dumps(plan))
    done = Command(tmp_path, "check", "plan.yaml").finish()
    assert done.stderr.startswith("2 problems"), done.stderr


def test_its_variables_are_masked(site, monkeypatch):
    write_package(site, "extra", {"my-kind": "own_kinds:Calling"})
    monkeypatch.setenv("MY_LOGIN", "plain words only")
    loaded = load_plan({"target": {"my-kind": {"handler": "app:shout"}}, "load": LOAD})
    assert loaded.draft.secrets.mask("sent plain words only") == "sent ***"


def test_a_mistake_deep_in_its_keys_is_placed(site):
    write_package(site, "extra", {"my-kind": "own_kinds:Calling"})
    found = problems_of({"my-kind": {"limits": {"size": "big"}}})
    assert found.keys() == {("target", "my-kind"), ("target", "my-kind", "limits", "size")}


@pytest.mark.parametrize(
    ("name", "said"), [("Unopened", "does not define open"), ("OpensNothing", "not an OpenTarget")]
)
def test_a_kind_that_does_not_open_is_a_setup_error(site, serve, name, said):
    write_package(site, "extra", {"my-kind": f"own_kinds:{name}"})
    with pytest.raises(SetupError, match=said) as refusal:
        serve("", {"my-kind": {}})
    assert keys_of(refusal) == [("target", "my-kind")]


def test_loading_a_plan_imports_no_kinds_runtime():
    targets = [{"pipeline": "a:b"}, {"function": "a:b"}, {"http": URL}, {"openai": URL}]
    program = (
        "import sys; from stagestorm.plan.loader import load_plan\n"
        f"for target in {targets}: load_plan({{'target': target, 'load': {LOAD}}})\n"
        "print(*sys.modules.keys() & {'aiohttp', 'stageflow'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


@pytest.mark.long
def test_the_example_runs_and_its_folder_opens_without_the_package(tmp_path):
    write_example(site := tmp_path / "site")
    flags = ["--out", "out", "--set", "load.phases.0.duration=500ms"]
    flags += ["--set", "load.arrivals=uniform", "--set", "expect=[wrong == 0]"]
    # The warm Ray never sees the package, so the actor must find it by the command's own path.
    program = Loan(Command.warm_ray).program if Command.warm_ray else None
    env = {"PYTHONPATH": str(site)}
    done = Command(tmp_path, "run", EXAMPLE / "plan.yaml", *flags, env=env, program=program)
    assert (done.finish().code, done.outcomes) == (0, {"ok": 20}), done.stdout
    summary = done.summary
    (done.out / "summary.json").unlink()
    assert Command(tmp_path, "report", "out").finish().code == 0
    assert json.loads((done.out / "summary.json").read_text()) == summary
