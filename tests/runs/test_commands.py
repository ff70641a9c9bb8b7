import subprocess
import sys

import pytest

import stagestorm
from command import Command, run, steady, write_plan

LOAD = f"load: {steady('50/s', '1s')}"


def test_help_and_the_stages_import_nothing_heavy():
    """That is what keeps --help quick, and `stagestorm.stages` fit for production."""
    script = "import sys, stagestorm.cli, stagestorm.stages; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "locust", "pandas", "numpy", "pyarrow", "aiohttp", "rich"} & set(imported)


def test_list_names_the_ready_plans(tmp_path):
    listed = Command(tmp_path, "list").finish()
    assert {"demo", "demo-fragile", "spike"} <= {
        line.split(" ")[0] for line in listed.stdout.splitlines()
    }


def test_doctor_says_which_toxiproxy_it_found(tmp_path, toxiproxy):
    doctor = Command(tmp_path, "doctor", env={"STAGESTORM_TOXIPROXY": str(toxiproxy)}).finish()
    assert (doctor.code, str(toxiproxy) in doctor.stdout) == (0, True)
    assert Command(tmp_path, "doctor", env={"STAGESTORM_TOXIPROXY": "absent"}).finish().code == 2


def test_check_prints_the_timeline_and_warns_of_a_bound_that_cannot_pass(tmp_path):
    write_plan(tmp_path, f"target: {{function: 'app:echo'}}\n{LOAD}\nexpect: [p99 < 1s]")
    checked = Command(tmp_path, "check", "plan.yaml").finish()
    assert checked.code == 0
    for part in ("50 requests", "steady", "plan.yaml:3", "needs 300"):
        assert part in checked.stdout
    assert not (tmp_path / "runs").exists()


def test_check_warns_of_a_fault_that_the_embedded_proxy_cannot_make(tmp_path):
    write_plan(
        tmp_path,
        f"""\
        target: {{function: 'app:echo'}}
        dependencies: {{db: {{upstream: '127.0.0.1:9', env: DB}}}}
        faults: [{{type: reset, dependency: db, during: steady}}]
        {LOAD}
        """,
    )
    checked = Command(tmp_path, "check", "plan.yaml", env={"STAGESTORM_TOXIPROXY": "embedded"})
    assert checked.finish().code == 0
    assert "cannot run on this machine: plan.yaml:3: faults[0]: `reset` needs" in checked.stdout


@pytest.mark.parametrize("command", ["run", "check"])
def test_every_problem_is_reported_at_once_with_its_line(tmp_path, command):
    write_plan(
        tmp_path,
        """\
        target:
          function: app:ecoh
          timout: 1s
        dependencies:
          db: {upstream: "127.0.0.1:1", env: DB}
        load:
          phases: [{name: steady, rate: 5/s, duration: 10s}]
        faults:
          - {type: disconnect, dependency: dbb, start: 20s, duration: 1s}
        expect:
          - p95 < 1s during stedy
          - eror_rate < 1%
        """,
    )
    refused = Command(tmp_path, command, "plan.yaml").finish()
    assert refused.code == 2
    problems = refused.stderr.splitlines()[1:]
    assert [int(problem.split(":")[1]) for problem in problems] == [2, 3, 9, 9, 11, 12]
    for meant in ("echo", "timeout", "db", "steady", "error_rate"):
        assert f"Did you mean '{meant}'?" in refused.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.long
@pytest.mark.cold
def test_a_target_that_does_not_build_gets_no_load_and_leaves_no_folder(tmp_path):
    refused = run(tmp_path, f"target: {{pipeline: 'app:does_not_build'}}\n{LOAD}")
    assert refused.code == 2
    (problem,) = [line for line in refused.stderr.splitlines() if "plan.yaml:1" in line]
    assert "the model file is missing" in problem
    assert "app.py, line" in problem
    assert not refused.out.exists()


def test_check_builds_the_target(tmp_path):
    write_plan(tmp_path, f"target: {{pipeline: 'app:does_not_build'}}\n{LOAD}")
    refused = Command(tmp_path, "check", "plan.yaml").finish()
    assert (refused.code, "the model file is missing" in refused.stderr) == (2, True)


@pytest.mark.long
def test_from_python(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(write_plan(tmp_path, ""))
    plan = {
        "target": {"function": "app:echo"},
        "cases": [{"input": "hi", "expect": {"$": "hi"}}],
        "load": {"phases": [{"rate": "50/s", "duration": "1s"}]},
    }
    result = stagestorm.run(plan, overrides={"target.actors": 1})
    assert (result.verdict, result.passed, result.exit_code) == ("pass", True, 0)
    assert (result.summary["outcomes"]["ok"], result.summary["proxy"]) == (50, "none")
    assert result.folder.parent == tmp_path / "runs"
    assert capfd.readouterr() == ("", "")


def test_from_python_a_bad_plan_raises():
    with pytest.raises(stagestorm.SetupError, match="Did you mean 'demo'"):
        stagestorm.run("dmeo")


@pytest.mark.parametrize(
    ("typed", "offered"), [("run demo-", "demo-fragile"), ("run --load sp", "spike")]
)
def test_the_shell_can_complete_plans_and_profiles(tmp_path, typed, offered):
    env = {
        "_STAGESTORM_COMPLETE": "complete_bash",
        "COMP_WORDS": f"stagestorm {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert Command(tmp_path, env=env).finish().stdout.split() == [offered]
