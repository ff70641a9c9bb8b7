"""`stagestorm compare`, called in this process on written-out recordings."""

import asyncio
import json
import re
import shutil
import signal

import pytest
from typer.testing import CliRunner

from pages import HOSTILE, browsing, painted
from recordings import record, request
from stagestorm.cli import app
from stagestorm.record.manifest import Window
from stagestorm.record.rows import StageRow, StageStatus
from stagestorm.search.compare import runs as runs_module


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for side, latency_ms in (("old", 20), ("new", 40)):
        for seed in range(3):
            (folder := root / side / str(seed)).mkdir(parents=True)
            stages = [StageRow(n, HOSTILE, 0, latency_ms, StageStatus.OK) for n in range(100)]
            record(folder, [request("ok", latency_ms)] * 100, stages=stages)
            (folder / "plan.yaml").write_text(f"seed: {seed}\ntarget: {{args: {{key: {side}-x}}}}")
    (root / "other").mkdir()
    record(root / "other", [request()] * 100, phases=[Window("another", "phase", 0, 10)])
    return root


@pytest.fixture
def compare(saved, tmp_path, monkeypatch):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(app, ["compare", *args])


def test_a_side_may_be_a_folder_a_list_or_a_glob(compare):
    said = [compare(a, "new", "--json") for a in ("old", "old/2, old/0,old/1", "old/*")]
    assert said[0].stdout == said[1].stdout == said[2].stdout
    answer = json.loads(said[0].stdout)
    assert (said[0].exit_code, answer["verdict"], len(answer["a"])) == (1, "fail", 3)
    assert answer["reasons"][0] == "p50, whole run: worse, from 20ms to 40ms."
    assert answer["warnings"][0] == "The plans of A and B differ in: target.args.key."
    assert "unknown" not in said[0].stdout


def test_two_repeats_pass_with_no_word_of_their_seeds(compare):
    said = compare("old/0", "old/1")
    assert (said.exit_code, said.stdout.splitlines()[0]) == (0, "B is not worse than A")
    assert "noise between runs is unknown" in said.stdout
    assert "differ" not in said.stdout
    assert "Reading 2 of 2" in said.stderr


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["nowhere", "new"], "A: nowhere is not a folder"),
        (["old", "empty"], "B: empty is not a run folder"),
        (["old", "new/7*"], "B: no folder matches new/7*"),
        (["old,old/1", "new"], "A: old/1 is named twice"),
        (["old", "new,old/1"], "old/1 is on both sides"),
        (["old,", "new"], "a name is empty"),
        (["old", "later"], "has format 99"),
        (["old", "other"], "no window in common"),
        (["old", "new", "--tolerance", "5"], "--tolerance: 5 has no unit"),
        (["old", "new", "--budget", "0"], "--budget"),
    ],
)
def test_bad_input_is_named_and_leaves_no_earlier_answer(compare, tmp_path, args, named):
    (tmp_path / "empty").mkdir()
    (tmp_path / "later").mkdir()
    (tmp_path / "later/run.json").write_text('{"format": 99}')
    for name in ("c.md", "c.html"):
        (tmp_path / name).write_text("B is not worse")
    said = compare(*args, "--markdown", "c.md", "--html", "c.html", "--json")
    assert (said.exit_code, json.loads(said.stdout)["verdict"]) == (2, None)
    assert named in said.stderr
    assert all("not worse" not in (tmp_path / name).read_text() for name in ("c.md", "c.html"))


@pytest.mark.parametrize("name", ["old/0/plan.yaml", "old/0/report.html"])
def test_a_runs_files_are_never_replaced(compare, tmp_path, name):
    (tmp_path / name).write_text("kept")
    assert compare("old", "new", "--html", name).exit_code == 2
    assert (tmp_path / name).read_text() == "kept"


def test_a_spent_budget_is_no_pass(compare):
    said = compare("old/0", "old/1", "--budget", "1us", "--html", "c.html")
    assert said.exit_code == 3
    assert "The --budget of" in said.stdout


def test_ctrl_c_keeps_the_runs_that_were_read(compare, monkeypatch):
    digest, read = runs_module.digest, []

    def interrupted(run, *rest):
        read.append(run)
        if len(read) == 3:
            signal.raise_signal(signal.SIGINT)
        return digest(run, *rest)

    monkeypatch.setattr(runs_module, "digest", interrupted)
    said = compare("old", "new", "--json", "--html", "c.html")
    answer = json.loads(said.stdout)
    assert (said.exit_code, answer["verdict"]) == (130, "inconclusive")
    assert answer["reasons"][0] == "Interrupted by SIGINT with 2 of 6 runs read."
    assert answer["rows"]


def test_every_view_has_the_answer_and_escapes_the_targets_text(compare, tmp_path):
    said = compare("old", "new", "--markdown", "c.md", "--html", "c.html")
    markdown, html = ((tmp_path / name).read_text() for name in ("c.md", "c.html"))
    for text in (said.stdout, markdown, html):
        assert "B is worse than A" in text
        assert not {"\x1b", "\u202e"} & set(text)
        assert "old-x" not in text
    assert "<img" not in html
    assert "<img" not in re.sub(r"`[^`]*`", "", markdown)
    timeline = json.loads(re.search(r'id="data">(.*?)</script>', html)[1])
    lines = {line["name"]: set(line["values"]) for line in timeline["charts"][0]["series"]}
    assert (len(lines), lines["A1"], lines["B3"]) == (6, {20}, {40})


@pytest.mark.long
def test_the_page_draws_both_sides_offline(compare, tmp_path):
    compare("old", "new", "--html", "c.html")

    async def look():
        async with browsing() as page:
            await page.goto((tmp_path / "c.html").as_uri())
            return await painted(page, "p50", "blue"), await painted(page, "p95", "red")

    assert min(asyncio.run(look())) > 50
