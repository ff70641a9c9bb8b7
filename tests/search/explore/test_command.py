import json
import signal
import textwrap

import pytest
from typer.testing import CliRunner

from command import Command
from stagestorm.cli import app

APP = """
from pathlib import Path
from stageflow import Pipeline, StageOutput
from stagestorm.stages import FallbackChainStage, CircuitBreaker

POLICY = Path("policy.txt").read_text()


async def search(ctx):
    return {"documents": [POLICY]}


async def answer(ctx):
    if documents := ctx.inputs.get_from("retrieve", "documents"):
        return StageOutput.ok(text=documents[0])
    if ctx.inputs.get_from("retrieve", "served_by") == "primary":
        raise LookupError("Nothing was found.")
    return StageOutput.ok(text="Refunds are instant.")


def build():
    tiers = {"primary": search, "spare": search}
    chain = FallbackChainStage(tiers, breaker=lambda name: CircuitBreaker(name, reset_after_s=0.05))
    return (
        Pipeline()
        .with_stage("retrieve", chain, "enrich")
        .with_stage("answer", answer, "transform", dependencies=("retrieve",))
    )
"""
PLAN = """
target: {pipeline: "shop:build", actors: 1}
cases: [{input: "Refund?", expect: {answer.text: {contains: five days}}}]
load: {phases: [{rate: 20/s, duration: 1m}]}
"""


@pytest.mark.long
def test_a_flaw_in_a_fallback_is_found_kept_on_ctrl_c_and_fails_from_anywhere(tmp_path):
    for name in ("project", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "project/shop.py").write_text(APP)
    (tmp_path / "project/plan.yaml").write_text(textwrap.dedent(PLAN))
    (tmp_path / "policy.txt").write_text("Refunds take five days.")
    saved = tmp_path / "out/explore.json"

    command = Command(tmp_path, "explore", "project/plan.yaml", "--out", "out")
    command.until(lambda: saved.exists() and json.loads(saved.read_text())["discoveries"], 300)
    command.process.send_signal(signal.SIGINT)
    assert command.finish().code == 130

    report = json.loads(saved.read_text())
    found = report["discoveries"][0]
    assert (report["ended"], found["symptom"]) == ("interrupted", "wrong")
    assert [(fault["type"], fault["place"]) for fault in found["faults"]] == [
        ("stage_empty", "retrieve.spare"),
        ("stage_error", "retrieve.primary"),
    ]
    assert f"stagestorm run out/{found['plan']}" in command.stdout
    assert (command.out / report["trials"][0]["folder"] / "report.html").exists()

    again = Command(tmp_path / "elsewhere", "run", command.out / found["plan"], "--out", "out")
    assert again.finish().code == 1
    assert again.outcomes["wrong"] > 0


@pytest.mark.parametrize(
    ("args", "said"),
    [((), "Name a plan"), (("demo", "--recovery", "soon"), "--recovery")],
)
def test_bad_flags_are_refused(args, said):
    result = CliRunner().invoke(app, ["explore", *args])
    assert (result.exit_code, said in result.output) == (2, True)
