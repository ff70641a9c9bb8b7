"""How many requests `check` says that each command can send."""

import asyncio
import re

import pytest
from typer.testing import CliRunner

from command import write_plan
from stagestorm.cli import app
from stagestorm.cli.check import request_count_lines
from stagestorm.engine import preflight
from stagestorm.processes.supervisor import Supervisor

CHAT = {"turns": ["a", "b", "c"]}
PLAN = {"target": {"function": "app:echo"}, "load": "smoke"}


def lines(plan):
    async def count():
        with Supervisor() as supervisor:
            runnable = await preflight.load(supervisor, plan, (), ["api.invalid"])
            return [*request_count_lines(runnable)]

    return dict(line.strip().split(": ", 1) for line in asyncio.run(count()) if line[0] == " ")


def most(**keys):
    found = {name: re.match(r"at most (\S+)", said) for name, said in lines(PLAN | keys).items()}
    return {name: match and int(match[1].replace(",", "")) for name, match in found.items()}


def test_a_search_may_spend_its_whole_budget_at_the_peak():
    # Ten minutes in trials of 1 s, and five in trials of 1.8 s. Each may round one request up.
    assert most() == {"run": 50 + 3, "capacity": 3000 + 600 * 4, "explore": 1500 + 167 * 4}
    assert most(outbound={"probes": 0}) == {"run": 50, "capacity": 3600, "explore": 1667}


def test_single_requests_are_counted_as_a_run_sends_them():
    assert most(target={"http": {"url": "http://api.invalid/ask"}})["run"] == 50
    assert most(dependencies={"llm": {"simulate": "openai", "env": "LLM"}})["run"] == 50 + 10


def test_explore_has_a_highest_load_of_its_own():
    counts = most(load={"profile": "spike", "base": "10/s"}, outbound={"probes": 0})
    assert (counts["capacity"], counts["explore"]) == (1000 * 600 + 600, 500 * 300 + 167)


def test_turns_and_baselines_count():
    counts = most(cases=["hi", CHAT | {"consistent": True}])
    assert counts["run"] == (25 * 1 + 25 * 3) + 3 * 3 + 2 * 3
    assert counts["capacity"] == 3600 * 3 + 600 * (3 * 3 + 2 * 3)
    assert most(cases=["hi", CHAT], consistent=True)["run"] == counts["run"] + 2


def test_users_who_think_have_a_bound():
    counts = most(load={"users": 4, "think": "2s", "duration": "21s"})
    assert counts == {"run": 4 * 11 + 3, "capacity": None, "explore": 4 * (150 + 167) + 167 * 3}


@pytest.mark.parametrize(
    "plan", [PLAN | {"load": {"users": 4}}, {"load": {"locustfile": __file__, "users": 4}}]
)
def test_other_closed_loops_are_bounded_by_their_users_and_time(plan):
    said = lines(plan)
    assert re.match(r"no fixed count \(4 users.* for 60s", said["run"])
    assert re.match(r"no fixed count \(4 users.* for 5m", said["explore"])


def test_check_prints_them_only_with_a_host_allowed(tmp_path):
    write_plan(tmp_path, "{target: {function: 'app:echo'}, load: smoke}")
    args = ["check", str(tmp_path / "plan.yaml")]
    assert "at most" not in CliRunner().invoke(app, args).output
    done = CliRunner().invoke(app, [*args, "--allow-host", "*.invalid"])
    assert done.exit_code == 0
    assert "may call *.invalid" in done.output
    assert "run: at most 53 requests (50 in the load, plus 3 before the load)" in done.output
