"""The command that a report gives is run by a real shell, and must load the same plan."""

import os
import subprocess
from importlib import import_module

import pytest
from typer.testing import CliRunner

from stagestorm.cli import app
from stagestorm.errors import SetupError
from stagestorm.plan.loader import load_plan
from stagestorm.plan.options import Options
from stagestorm.report.repeat import save_command, saved_command

PLAN = "{target: {function: 'json:dumps'}, load: smoke}"


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """Gives the plan and options that the command line makes of some words."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "my plan's.yaml").write_text(PLAN)
    found = []

    async def run_plans(sources, options, *_):
        found.append((*sources, options))
        raise SetupError("That is far enough.")

    # By attribute, that name is the command's function and not its module.
    monkeypatch.setattr(import_module("stagestorm.cli.run"), "run_plans", run_plans)

    def ask(words):
        assert "far enough" in CliRunner().invoke(app, words).output
        return found.pop()

    return ask


def loaded(source, options):
    return load_plan(source, options.overrides, options.allowed_hosts).draft


def command_for(folder, source, options):
    draft = loaded(source, options)
    draft.save(folder / "plan.yaml")
    save_command(folder, source, options, draft.secrets)
    return saved_command(folder)


def words_of(command):
    script = f"stagestorm() {{ printf '%s\\0' \"$@\"; }}; {command}"
    return os.fsdecode(subprocess.check_output(["sh", "-c", script])).split("\0")[:-1]


@pytest.mark.parametrize(
    "words",
    [
        ["my plan's.yaml", "--set", "target.actors=3", "--set", "name='007'"],
        ["my plan's.yaml", "--set", 'cases=[{input: "it\'s $(x) é\\n\\U0001F600", weight: 1e-7}]'],
        ["--function", "json:dumps", "--load", "spike", "--base", "20/s", "--duration", "30s"],
        ["--url", "http://service.invalid/ask?a=1&b=2", "--allow-host", "service.invalid"],
    ],
)
def test_it_asks_for_the_same_run(asked, tmp_path, words):
    first = asked(["run", *words, "--out", "run"])
    again = asked(words_of(command_for(tmp_path / "run", *first)))
    assert loaded(*again).document.data == loaded(*first).document.data
    assert (again[0], again[1].out) == (first[0], None)


def test_a_plan_given_in_python_is_repeated_from_its_saved_copy(asked, tmp_path):
    plan = {"target": {"function": "json:dumps", "actors": 3}, "load": "spike", "seed": 5}
    again = loaded(*asked(words_of(command_for(tmp_path / "run", plan, Options()))))
    assert (again.document.data, again.folder) == (loaded(plan, Options()).document.data, tmp_path)


def test_secrets_are_masked_and_variables_stay_variables(asked, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    words = ["run", "--url", "http://me:hunter22@127.0.0.1:1/?api_key=sk-123456"]
    words += ["--set", "target.http.headers={Cookie: Bearer it's-secret, X-Token: ab}"]
    words += ["--set", "target.http.headers.X-Api-Key=${MY_TOKEN}"]
    command = command_for(tmp_path / "run", *asked(words))
    assert words_of(command)[2:] == [
        "http://me:***@127.0.0.1:1/?api_key=***",
        "--set",
        'target.http.headers={"Cookie": "***", "X-Token": "***"}',
        "--set",
        'target.http.headers.X-Api-Key="${MY_TOKEN}"',
    ]
