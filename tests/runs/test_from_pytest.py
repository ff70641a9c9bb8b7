"""The fixture, in a test suite of a user's own."""

import asyncio
import json
import re
import signal
import sys
import textwrap
import threading

import pytest

import stagestorm
from command import Command
from stagestorm.engine.interrupt import Interrupt

APP = """
import itertools, json, os
calls = itertools.count(1)
def answer(question):
    if (nth := next(calls)) == 1:
        with open("lives", "a") as lives:
            print(json.dumps([os.getpid(), os.getppid(), hash("seed")]), file=lives)
    return {"nth": nth, "colour": os.environ.get("COLOUR")}
"""
PLAN = """
target: {function: "app:answer"}
outbound: {probes: 0}
load: {arrivals: uniform, phases: [{name: steady, rate: 20/s, duration: 1s}]}
cases: [{input: hello, expect: {nth: {lt: 11}, colour: red}}]
"""
SUITE = """
import psutil, pytest
from contextlib import suppress

@pytest.fixture(autouse=True)
def red(monkeypatch):
    monkeypatch.setenv("COLOUR", "red")

def test_first(stagestorm_run):
    assert stagestorm_run("plan.yaml").summary["outcomes"]["ok"] == 20

def test_module_state_is_new(stagestorm_run):
    stagestorm_run("plan.yaml")

def test_wrong(stagestorm_run, monkeypatch):
    monkeypatch.setenv("COLOUR", "blue")
    assert stagestorm_run("plan.yaml", check=False).verdict == "fail"
    stagestorm_run("plan.yaml")

def test_inconclusive(stagestorm_run):
    stagestorm_run("plan.yaml", overrides={"expect": ["p99 < 10s"]})

def test_bad_plan(stagestorm_run):
    stagestorm_run("plan.yaml", overrides={"target.actros": 1}, check=False)

def test_a_killed_actor_is_replaced(stagestorm_run):
    kill = {"type": "kill_actor", "start": "0.5s", "duration": "0.2s"}
    changes = {"faults": [kill], "cases": ["hello"], "load.phases.0.duration": "4s"}
    result = stagestorm_run("plan.yaml", overrides=changes, check=False)
    assert result.summary["events"]["actor.replaced"] == 1

def test_a_ray_that_died_is_started_again(stagestorm_run):
    driver = "stagestorm.engine.ray_driver"
    [ray] = [p for p in psutil.Process().children() if driver in p.cmdline()]
    family = [ray, *ray.children(recursive=True)]
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(family[1:], timeout=3)
    stagestorm_run("plan.yaml")
"""
WHOSE = """
import tabnanny, time
def answer(question):
    return {"app": "NAME", "zone": time.strftime("%z"), "ours": hasattr(tabnanny, "OURS")}
"""
OWN_SUITE = """
import pytest
ZONES = [("first", "JST-9", "+0900"), ("second", "UTC", "+0000")]

@pytest.mark.parametrize(("app", "zone", "offset"), ZONES)
def test_it(stagestorm_run, monkeypatch, app, zone, offset):
    for folder in ("first", "second", "source"):
        monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("TZ", zone)
    case = {"input": "hello", "expect": {"app": app, "zone": offset, "ours": True}}
    stagestorm_run(f"{app}/plan.yaml", overrides={"cases": [case], "target.actors": 1})
"""


def start_pytest(folder, **files):
    (folder / "suite").mkdir()
    for name, text in files.items():
        (folder / "suite" / name.replace("__", ".")).write_text(textwrap.dedent(text))
    flags = ["-W", "error", f"--basetemp={folder / 'temp'}"]
    return Command(folder, "suite", *flags, program=[sys.executable, "-m", "pytest"])


def pytest_in(folder, **files):
    return start_pytest(folder, **files).finish()


@pytest.mark.long
def test_tests_share_a_ray_but_no_state_and_fail_with_the_reasons(tmp_path):
    done = pytest_in(tmp_path, app__py=APP, plan__yaml=PLAN, test_it__py=SUITE)
    assert "3 failed, 4 passed" in done.stdout, done.stdout
    failed = re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.M)
    assert failed == ["test_wrong", "test_inconclusive", "test_bad_plan"]
    for words in ("fail: wrong == 0", '"blue"', "report.html", "inconclusive: p99", "actros"):
        assert words in done.stdout
    lives = [json.loads(line) for line in (tmp_path / "lives").read_text().splitlines()]
    pids, parents, hash_seeds = map(set, zip(*lives[:10], strict=True))
    assert (len(pids), len(parents), len(hash_seeds)) == (10, 2, 2)


@pytest.mark.long
def test_each_run_has_its_own_tests_code_and_settings(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "plan.yaml").write_text(PLAN)
        (tmp_path / name / "app.py").write_text(WHOSE.replace("NAME", name))
    (tmp_path / "source").mkdir()
    (tmp_path / "source/tabnanny.py").write_text("OURS = True")
    done = pytest_in(tmp_path, test_it__py=OWN_SUITE)
    assert "2 passed" in done.stdout, done.stdout


@pytest.mark.long
def test_ctrl_c_ends_the_suite_saves_the_run_and_leaves_no_process(tmp_path):
    suite = """
        def test_long(stagestorm_run):
            stagestorm_run("plan.yaml", overrides={"load.phases.0.duration": "5m"}, out="out")
        def test_next():
            open("went-on", "w").close()
        """
    running = start_pytest(tmp_path, app__py=APP, plan__yaml=PLAN, test_it__py=suite)
    running.until((tmp_path / "lives").exists)
    running.process.send_signal(signal.SIGINT)
    assert running.finish().code == pytest.ExitCode.INTERRUPTED
    assert running.summary["exit_code"] == 130
    assert not (tmp_path / "went-on").exists()


def test_a_timeout_of_the_callers_own_stops_the_run():
    class Late(Exception):
        pass

    def late(*_):
        raise Late

    async def work():
        await asyncio.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        await asyncio.wait_for(interrupt.stop.wait(), 20)

    interrupt, before = Interrupt(), signal.signal(signal.SIGUSR1, late)
    try:
        with pytest.raises(Late):
            interrupt.run(work())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert interrupt.stop.is_set()


def test_a_suite_that_does_not_ask_for_it_imports_nothing_else(tmp_path):
    suite = """
        import sys
        def test_imports():
            ours = {name for name in sys.modules if name.startswith(("stagestorm", "ray"))}
            assert ours == {"stagestorm", "stagestorm.pytest_plugin"}
        """
    done = pytest_in(tmp_path, test_it__py=suite)
    assert done.code == 0, done.stdout


def test_one_result_never_stands_for_several_plans():
    with pytest.raises(stagestorm.SetupError, match=r"missions stands for \d+ plans"):
        stagestorm.run("missions")
