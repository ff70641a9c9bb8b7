"""Faults that a user's package adds, starting with the example in examples/fault."""

import json
import pickle
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from command import Command
from faults.http.proxy import JSON, Api, running
from faults.sockets import fault
from serving import serve
from stagestorm.cli import app
from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.faults.switches import arm_faults
from stagestorm.faults.tcp.proxies import beyond_embedded
from stagestorm.faults.tcp.toxics import state_under
from stagestorm.outcomes import ExitCode, Outcome
from stagestorm.plan.loader import load_plan
from stagestorm.record.fault_problems import ProxyFailed
from stagestorm.record.manifest import Manifest
from stagestorm.search.explore.model import ExploreSettings, FaultPlace, Observation
from stagestorm.search.explore.order import menu_of
from stagestorm.targets.parts import Places

__all__ = ["serve"]

EXAMPLE = Path(__file__).parents[2] / "examples" / "fault"
PLAN = {
    "target": {"function": "json:dumps"},
    "cases": [{"input": "x"}],
    "dependencies": {"db": {"upstream": "http://127.0.0.1:9", "env": "DB"}},
    "load": {"phases": [{"rate": "1/s", "duration": "10s"}]},
}
WHEN = {"start": "0s", "duration": "5s"}

OWN_FAULTS = """
from typing import Literal
from stagestorm.plan.fault import Fault
from stagestorm.plugins import BodyFault, HttpFault, PressureFault, Refusal, StageFault, ToxicFault

class Teapot(HttpFault):
    type: Literal["teapot"]
    def refusal(self):
        return Refusal(418)

class Buggy(HttpFault):
    type: Literal["buggy"]
    def rule(self, dice):
        raise KeyError("oops")

class Faulty(HttpFault):
    type: Literal["faulty"]
    hook: str
    def hold_s(self, dice):
        return "1s" if self.hook == "hold_s" else 0
    def refusal(self):
        return 418 if self.hook == "refusal" else None

class Garbled(BodyFault):
    type: Literal["garbled"]
    hook: str
    def change(self, content):
        return content.decode() if self.hook == "returns" else content.upper(1)

class Clumsy(StageFault):
    type: Literal["clumsy"]
    hook: str
    def hold_s(self):
        return "1s" if self.hook == "hold_s" else 0
    def failure(self, code):
        return ValueError if self.hook == "failure" else None
    def changer(self):
        return abs if self.hook == "changer" else None

class Shout(StageFault):
    type: Literal["shout"]
    def changer(self):
        return str.upper

class Satellite(ToxicFault):
    type: Literal["satellite"]
    kind: str = "latency"
    attributes: dict = {"latency": 600, "jitter": 0}
    def toxic(self):
        return self.kind, self.attributes

class Counter:
    hits = 0
    def start(self):
        self.hits += 1
    def stop(self):
        pass

class Nudge(PressureFault):
    type: Literal["nudge"]
    broken: bool = False
    def switchable(self):
        return object() if self.broken else Counter()

class Orphan(Fault):
    type: Literal["orphan"]
"""
OWN_TYPES = ("teapot", "buggy", "faulty", "garbled", "clumsy", "shout", "satellite", "nudge")


def write_package(site, name, entry_points):
    """Python finds a package by its `.dist-info` folder on `sys.path`."""
    (info := site / f"{name.replace('-', '_')}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"{key} = {value}" for key, value in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[stagestorm.faults]", *lines]))


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages, for this process and its children."""
    site, project = tmp_path / "site", tomllib.loads((EXAMPLE / "pyproject.toml").read_text())
    write_package(site, "login-page", project["project"]["entry-points"]["stagestorm.faults"])
    write_package(site, "own", {name: f"own_faults:{name.title()}" for name in OWN_TYPES})
    shutil.copy(EXAMPLE / "login_page.py", site)
    (site / "own_faults.py").write_text(OWN_FAULTS)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    yield site
    for name in ("login_page", "own_faults"):
        sys.modules.pop(name, None)


def plan_with(kind, /, **keys):
    return load_plan(PLAN | {"faults": [{"type": kind, **WHEN, **keys}]}).plan


def problems_with(kind, /, **keys):
    with pytest.raises(SetupError) as refusal:
        plan_with(kind, **keys)
    return {problem.key[2:]: problem.message for problem in refusal.value.problems}


def test_the_example_is_validated_and_pickles(site):
    plan = load_plan(EXAMPLE / "plan.yaml").plan
    assert plan.faults[0].title == "Session expired"
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_its_mistakes_are_reported_together(site):
    found = problems_with("http_login_pag", dependency="dc", titel="x", share="200%")
    assert found.keys() == {("type",), ("dependency",), ("titel",), ("share",)}
    assert "'http_login_page'" in found["type",]


def test_explore_tries_it_on_http_dependencies(site):
    def main_types(place):
        return [each.type for each in menu_of(place, Observation(), ExploreSettings(1, 1)).main]

    assert main_types(FaultPlace("db", "dependency", http=True))[-1] == "http_login_page"
    assert "http_login_page" not in main_types(FaultPlace("db", "dependency"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("gone", "absent:Gone", "No module named 'absent'"),
        ("counter", "own_faults:Counter", "a subclass of Fault"),
        ("kettle", "own_faults:Teapot", 'Literal["kettle"]'),
        ("orphan", "own_faults:Orphan", "a family's base class"),
        ("disconnect", "own_faults:Teapot", "by Stagestorm and by the package bad"),
        ("teapot", "own_faults:Teapot", "by the package bad and by the package own"),
    ],
)
def test_a_bad_entry_point_stops_only_the_plans_that_use_it(site, name, value, cause):
    write_package(site, "bad", {name: value})
    assert cause in problems_with(name, dependency="db")["type",]
    assert plan_with("timeout", dependency="db").faults


def test_http_faults_run_in_the_proxy_and_a_bug_in_one_is_not_the_targets(site):
    with running() as proxy, Api(proxy) as api:
        page = api.inject("http_login_page")
        assert api.call().body == b"<html><title>Sign in</title></html>"
        assert api.check_effect(page) == []
        with pytest.raises(FaultError) as failure:
            api.inject("buggy")
        assert isinstance(failure.value.reason, ProxyFailed)
        assert failure.value.reason.error == "KeyError: 'oops'"
        api.inject("teapot")
        assert api.call().status == 418


def test_a_call_goes_on_without_an_http_fault_that_has_a_bug(site):
    hooks = {"hold_s": "faulty", "refusal": "faulty", "returns": "garbled", "raises": "garbled"}
    with running() as proxy, Api(proxy) as api:
        for count, (hook, kind) in enumerate(hooks.items(), 1):
            injected = api.inject(kind, hook=hook)
            assert [(r.status, r.body) for r in (api.call(), api.call())] == [(200, JSON)] * 2
            assert api.check_effect(injected) == []
            assert len(api.proxies.problems) == count


@pytest.mark.parametrize("define", ["def", "async def"])
@pytest.mark.parametrize("hook", ["hold_s", "failure", "changer"])
def test_a_call_goes_on_without_a_stage_fault_that_has_a_bug(site, serve, define, hook):
    served = serve(
        f"{define} answer(text): return text",
        {"function": "app:answer"},
        [{"input": "hi", "expect": {"$": "hi"}}] * 2,
        faults=[{"type": "clumsy", "hook": hook, "call": "app:answer", **WHEN}],
    )
    assert served.outcomes == [Outcome.OK] * 2
    (problem,) = served.fault_problems
    assert "TypeError" in problem.text


def test_a_stage_fault_runs_in_the_actor(site, serve):
    served = serve(
        "def answer(text): return text",
        {"function": "app:answer"},
        [{"input": "hi", "expect": {"$": "HI"}}],
        faults=[{"type": "shout", "call": "app:answer", **WHEN}],
    )
    assert (served.outcomes, served.hits) == ([Outcome.OK], {"shout": 1})


def test_a_pressure_fault_is_switched_in_the_actor(site):
    with arm_faults(plan_with("nudge"), {}, Places({})) as switchboard:
        switchboard.switch("nudge", on=True)
        assert switchboard.new_hits() == {"nudge": 1}


def test_a_pressure_fault_that_cannot_be_switched_stops_the_run(site):
    plan = plan_with("nudge", broken=True)
    with pytest.raises(SetupError) as refusal, arm_faults(plan, {}, Places({})):
        pass
    assert [problem.key for problem in refusal.value.problems] == [("faults", 0)]


@pytest.mark.parametrize(
    "attributes", [{"latency": 6}, {"latency": 6, "jiter": 0}, {"latency": 0.5, "jitter": 0}]
)
def test_a_toxic_needs_exactly_its_own_attributes(site, attributes):
    assert problems_with("satellite", dependency="db", attributes=attributes).keys() == {("type",)}


def test_the_embedded_proxy_refuses_a_timeout_that_it_would_not_end(site):
    assert list(beyond_embedded([fault("satellite", kind="timeout", attributes={"timeout": 50})]))


def test_a_tcp_fault_is_one_of_toxiproxys_toxics(site):
    settings = state_under([fault("satellite")]).toxics.values()
    assert [each.attributes["latency"] for each in settings if each.toxicity] == [600]
    assert "'lag'" in problems_with("satellite", dependency="db", kind="lag")["type",]


@pytest.mark.long
def test_the_example_runs_and_its_folder_opens_without_the_package(site, tmp_path):
    done = Command(tmp_path, "run", EXAMPLE / "plan.yaml", "--out", "out").finish()
    assert done.code == ExitCode.FAIL
    assert done.outcomes.keys() == {"ok", "wrong"}
    assert (done.table("calls")["fault"] == "http_login_page").sum() == done.outcomes["wrong"]
    assert not Manifest.load(done.out).problems

    summary = done.summary
    shutil.rmtree(site)
    (done.out / "report.html").unlink()
    assert "login_page" not in sys.modules
    assert CliRunner().invoke(app, ["report", str(done.out)]).exit_code == ExitCode.FAIL
    assert json.loads((done.out / "summary.json").read_text()) == summary
    assert "http_login_page on faq" in (done.out / "report.html").read_text()
