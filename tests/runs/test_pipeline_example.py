"""Takes each step of docs/your-pipeline.md for real."""

import shutil
from pathlib import Path

import pytest

from command import Command

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "pipeline")


def run(folder, plan, *args):
    return Command(folder, "run", plan, "--out", "out", *args).finish()


def test_the_starter_plan_runs_as_it_stands(folder):
    assert Command(folder, "init", "helpdesk:build").finish().code == 0
    done = run(folder, "plan.yaml")
    assert (done.code, done.outcomes) == (0, {"ok": 50})


def test_a_shared_stage_is_inconsistent(folder):
    done = run(folder, "race.yaml")
    assert done.code == 1
    assert done.outcomes["wrong"] > 20
    assert "answer.text is as it was alone" in done.stdout
    # Both actors had the baselines.
    assert set(done.table("requests").query("outcome == 'wrong'")["actor"]) == {0, 1}


def test_its_healthy_twin_is_consistent(folder):
    done = run(folder, "race.yaml", "--set", "target.args.share_stage=false")
    assert (done.code, set(done.outcomes)) == (0, {"ok", "blocked"})
    assert done.table("requests")["checked"].all()
    assert set(done.table("stages")["request"]) == set(range(300))


def test_a_hidden_outage_gives_wrong_answers(folder):
    done = run(folder, "outage.yaml")
    assert done.code == 1
    assert done.outcomes["wrong"] > 10


def test_an_open_outage_gives_errors_and_recovers(folder):
    done = run(folder, "outage.yaml", "--set", "target.args.hide_errors=false")
    assert (done.code, set(done.outcomes)) == (0, {"ok", "error"})


def test_a_case_that_holds_the_loop_alone_stops_the_run(folder):
    (folder / "stuck.py").write_text("import time\nasync def f(text): time.sleep(600)")
    (folder / "stuck.yaml").write_text(
        "target: {function: 'stuck:f', timeout: 1s}\n"
        "load: smoke\n"
        "cases:\n"
        "  - {input: a, consistent: true}\n"
    )
    done = run(folder, "stuck.yaml")
    assert done.code == 2
    assert "stuck.yaml:4: cases[0]: sent alone" in done.stderr
    assert "event loop" in done.stderr
