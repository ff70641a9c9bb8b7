import asyncio
import re
import sys
import textwrap
from pathlib import Path

import pytest

from stagestorm.cli.init import init_command, starter_plan
from stagestorm.cli.survey import _inspect
from stagestorm.errors import SetupError
from stagestorm.plan.loader import load_plan
from stagestorm.targets.references import BadCode, resolve

APP = """
import os
from stageflow import Pipeline, StageKind

SEARCH = os.environ.get("SEARCH_URL", "http://localhost:9200")
def later(): return os.getenv("DB_DSN", "postgres://me:hunter22@db/x"), os.environ["LOG_LEVEL"]

class MockLlm: ...
async def stage(ctx): os._exit(9)

def build(llm: MockLlm, top_k=3, api_key="sk-hunter22"):
    first = Pipeline().with_stage("safety", stage, StageKind.GUARD)
    return first.with_stage("reply", stage, StageKind.AGENT, dependencies=("safety",))
pipeline = build(None)
def needy(db, name: str): return Pipeline().with_stage("find", stage, StageKind.ENRICH)
def annotated(db) -> Pipeline: ...
async def create(size=1): return pipeline.build()
def create_offline(): raise ConnectionError("no database")
def make(): return answer
def answer(question="hi", metadata=None, model="small"): raise AssertionError
def create_ticket(text): raise AssertionError
async def run_pipeline(x): await Pipeline().with_stage("a", stage).run(input_text=x)
def number(): return 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("desk.py").write_text(textwrap.dedent(APP))
    yield
    sys.modules.pop("desk", None)


def look_at(name):
    return asyncio.run(_inspect(resolve(f"desk:{name}", [str(Path.cwd())])))


def with_its_examples(text):
    Path("full.yaml").write_text(re.sub(r"(?m)^( *)# (?=[a-z -])", r"\1", text))
    return load_plan("full.yaml").plan


def test_a_pipeline_is_inspected_in_another_process(capsys, monkeypatch):
    assert init_command("desk.py:build", None) == 0
    assert "desk" not in sys.modules
    said, text = capsys.readouterr().out, Path("plan.yaml").read_text()
    assert "safety (guard), reply (agent)" in said
    assert "stagestorm run plan.yaml" in said
    assert "hunter22" not in text
    assert load_plan("plan.yaml").plan.target.args == {"llm": {"factory": "desk:MockLlm"}}
    monkeypatch.setenv("DB_DSN", "postgres://localhost/x")
    full = with_its_examples(text)
    assert full.dependencies.keys() == {"search", "db"}
    assert (full.target.args["top_k"], len(full.faults), len(full.expectations)) == (3, 1, 3)


@pytest.mark.parametrize(
    ("name", "kind", "stages", "missing"),
    [
        ("pipeline", "pipeline", ["safety", "reply"], []),
        ("create", "pipeline", ["safety", "reply"], []),
        ("needy", "pipeline", ["find"], ["db", "name"]),
        ("annotated", "pipeline", [], ["db"]),
        *(
            (name, "function", [], [])
            for name in ("make", "answer", "create_ticket", "run_pipeline")
        ),
    ],
)
def test_what_a_name_is_taken_for(monkeypatch, name, kind, stages, missing):
    found = look_at(name)
    assert (found.plan_key, list(found.stages), found.missing) == (kind, stages, missing)
    assert found.build_error is None
    monkeypatch.setenv("DATABASE_URL", "localhost:5432")
    assert with_its_examples(starter_plan(f"desk:{name}", found)).consistent


def test_a_factory_that_fails_is_only_a_warning():
    assert "no database" in look_at("create_offline").build_error


@pytest.mark.parametrize(("name", "said"), [("SEARCH", "it is a str"), ("number", "gives a int")])
def test_what_is_no_target(name, said):
    with pytest.raises(BadCode, match=said):
        look_at(name)


def test_a_url_is_only_written_down(capsys):
    assert init_command("http://localhost:9/ask", Path("plans/a.yaml")) == 0
    assert load_plan("plans/a.yaml").plan.endpoint.url == "http://localhost:9/ask"
    assert with_its_examples(Path("plans/a.yaml").read_text()).target.kind.body
    assert "--allow-host" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("desk.py", "must be module:name"),
        ("localhost:8000", "must be module:name"),
        ("http://", "The URL is not the address"),
        ("desk:biuld", "Did you mean 'build'"),
    ],
)
def test_a_bad_target_writes_nothing(target, said):
    with pytest.raises(SetupError, match=said):
        init_command(target, None)
    assert not Path("plan.yaml").exists()


def test_a_plan_is_never_overwritten():
    Path("plan.yaml").write_text("mine")
    with pytest.raises(SetupError, match="exists already"):
        init_command("desk:build", None)
    assert Path("plan.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["race.yaml", "outage.yaml"])
def test_the_walk_that_starts_with_init_quotes_its_plans_as_they_are(name):
    root = Path(__file__).parents[2]
    plan = (root / "examples" / "pipeline" / name).read_text()
    assert plan in (root / "docs" / "your-pipeline.md").read_text()
