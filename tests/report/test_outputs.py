"""--junit, --markdown and --json, through the command line, with saved runs in place of load."""

import asyncio
import json
import os
import signal
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from command import Command
from recordings import judged, request
from stagestorm.cli import app
from stagestorm.engine.interrupt import Interrupted
from stagestorm.errors import SetupError
from stagestorm.plan import ready
from stagestorm.record.problems import Opaque
from stagestorm.report.junit import junit_xml
from stagestorm.report.markdown import markdown
from stagestorm.report.results import PlanResult
from stagestorm.report.terminal import plain_console
from stagestorm.report.text import one_line, printable, printable_json

run_module = import_module("stagestorm.cli.run")
ALL = ("--junit", "ci/junit.xml", "--markdown", "ci/summary.md", "--json")
HOSTILE = "</failure>]]> <img src=x> [a](b) `|` @you \x00\x1b[2J\uffff\n::error::x\nPASS"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    wrong = request("wrong", kind="check:$", input=HOSTILE, expected="4", got=HOSTILE)
    error = request("error", kind="KeyError", message=HOSTILE)
    good, fast = [request()._replace(checked=True)] * 100, ["p95 < 1s"]
    recipes = {
        "pass": (good, fast, {}),
        "fail": ([*good, wrong, error, error], fast, {}),
        "too few": (good, ["p99 < 1s"], {}),
        "troubled": (good, fast, {"problems": (Opaque(HOSTILE),)}),
        "interrupted": (good, fast, {"signal": 2}),
    }
    made = {}
    for name, (rows, expect, manifest) in recipes.items():
        folder = tmp_path_factory.mktemp("run")
        made[name] = folder, judged(folder, rows, expect, **manifest)
    return made


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The page has tests of its own, and is most of the time that `report` takes.
    monkeypatch.setattr(run_module, "save_reports", lambda folder, summary: summary.save(folder))


@pytest.fixture
def plans_end(monkeypatch, runs):
    """Stands in for the load: each plan ends as a saved run did, is refused, or raises."""

    def script(*endings):
        seen_before = []

        async def run_plans(sources, options, progress, interrupt, on_judged, on_refused):
            for ending in endings:
                seen_before.append(red_if_written())
                if isinstance(ending, Interrupted):
                    interrupt.number = ending.number
                if isinstance(ending, BaseException):
                    raise ending
                if ending == "refused":
                    on_refused("refused", SetupError("no database"))
                else:
                    on_judged(*runs[ending])

        monkeypatch.setattr(run_module, "run_plans", run_plans)
        return seen_before

    return script


def stagestorm(*args):
    return CliRunner().invoke(app, [*map(str, args)])


def red(path="ci/junit.xml"):
    """The tests that are not green. The totals, which some servers go by, must agree."""
    root = ElementTree.parse(path).getroot()
    for element in (root, *root):
        for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error"}.items():
            assert int(element.get(total)) == len(element.findall(f".//{tag}"))
    return [
        (test.get("classname"), test.get("name"), child.tag)
        for test in root.iter("testcase")
        for child in test
        if child.tag != "system-out"
    ]


def red_if_written():
    return red() if Path("ci/junit.xml").exists() else None


def heading():
    return Path("ci/summary.md").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("name", "code", "title", "not_green"),
    [
        ("pass", 0, "✅ PASS", {}),
        (
            "fail",
            1,
            "❌ FAIL",
            dict.fromkeys(["verdict", "wrong == 0", "error_rate < 1%"], "failure"),
        ),
        ("too few", 3, "⚠️ INCONCLUSIVE", {"verdict": "error", "p99 < 1s": "error"}),
        ("troubled", 3, "⚠️ INCONCLUSIVE", {"verdict": "error"}),
        ("interrupted", 130, "⚠️ INCONCLUSIVE", {"verdict": "error"}),
    ],
)
def test_only_a_pass_is_green(runs, name, code, title, not_green):
    folder, _ = runs[name]
    result = stagestorm("report", folder, *ALL)
    assert result.exit_code == code
    assert {test: tag for _, test, tag in red()} == not_green
    assert heading() == f"## {title}: test"
    assert json.loads(result.stdout) == json.loads((folder / "summary.json").read_text())
    assert title.split()[1] in result.stderr


@pytest.mark.parametrize(
    "args",
    [
        ["run", "dmeo"],
        ["run"],
        ["run", "demo", "--set", "x"],
        ["run", "demo", "--wacth"],
        ["run", "demo", "--metrics-port", "x"],
        ["report", "absent"],
        ["report"],
    ],
)
def test_a_refusal_replaces_an_earlier_pass(runs, args):
    stagestorm("report", runs["pass"][0], *ALL)
    result = stagestorm(*args, *ALL)
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["exit_code"], printed["verdict"]) == (2, 2, None)
    assert printed["reasons"][0] in result.stderr
    assert [tag for *_, tag in red()] == ["error"]
    assert "NO VERDICT" in heading()


def test_several_plans_end_with_one_table_and_one_list(plans_end):
    plans_end("pass", "refused", "fail")
    result = stagestorm("run", "a", "b", "c", *ALL)
    assert result.exit_code == 1
    assert [one["verdict"] for one in json.loads(result.stdout)] == ["pass", None, "fail"]
    assert {suite for suite, *_ in red()} == {"refused", "test (2)"}
    *_, tally, _, _, _, passed, refused, failed = result.stderr.splitlines()
    assert passed.split() == ["pass", "test", "100", "0", "0", "20ms"]
    assert (refused.endswith("no database"), failed.split()[2:5]) == (True, ["103", "1", "2"])
    assert tally == "3 plans: 1 passed, 1 failed, 1 with no verdict."
    assert heading() == f"## ❌ {tally}"


def test_a_command_killed_at_any_point_leaves_red_for_the_plans_not_yet_judged(plans_end):
    seen_before = plans_end("pass", "pass")
    assert stagestorm("run", "a", "b", *ALL).exit_code == 0
    assert [[suite for suite, *_ in seen] for seen in seen_before] == [["a", "b"], ["b"]]
    assert (red(), heading()) == ([], "## ✅ 2 plans: 2 passed.")


@pytest.mark.parametrize(
    ("cause", "code"),
    [
        (Interrupted(signal.SIGTERM), 143),
        (ZeroDivisionError(), 3),
        (asyncio.CancelledError(), 3),
        (SystemExit(0), 3),
    ],
)
def test_plans_that_were_never_reached_are_not_green(plans_end, cause, code):
    plans_end("pass", cause)
    result = stagestorm("run", "a", "b", "c", *ALL)
    assert result.exit_code == code
    assert red() == [("b", "verdict", "error"), ("c", "verdict", "error")]
    assert [one["exit_code"] for one in json.loads(result.stdout)] == [0, code, code]
    assert heading() == "## ⚠️ 3 plans: 1 passed, 2 with no verdict."


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--junit", "plan.yaml/junit.xml"], "cannot be written"),
        (["--markdown", "x" * 300], "cannot be written"),
        (["--markdown", "."], "is a folder"),
        (["--junit", "new", "--out", "new"], "is a folder"),
        (["--junit", "plan.yaml"], "never replaced"),
        (["--junit", "-"], "/dev/stdout"),
        (["--junit", "/dev/stdout", "--json"], "to itself"),
        (["--junit", "same", "--markdown", "./same"], "Name another"),
    ],
)
def test_a_file_that_will_not_do_is_refused_before_any_load(plans_end, flags, why):
    started = plans_end("pass")
    Path("plan.yaml").write_text("mine")
    result = stagestorm("run", "demo", *flags)
    assert (result.exit_code, started, Path("plan.yaml").read_text()) == (2, [], "mine")
    assert why in result.stderr


def test_help_leaves_the_files_alone():
    assert (stagestorm("run", *ALL, "--help").exit_code, red_if_written()) == (0, None)


def test_a_crash_after_the_only_plan_passed_is_not_a_pass_in_json(plans_end):
    plans_end("pass", ZeroDivisionError())
    result = stagestorm("run", "a", *ALL)
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (3, None)


def test_a_closed_pipe_takes_no_other_stream_with_it(capfd):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        plain_console(pipe).print("progress")
    os.write(1, b"the summary")
    assert capfd.readouterr().out == "the summary"


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        ("got ##vso[task.complete result=Succeeded;]", "##vso["),
        ("got ###teamcity[buildStatus status='SUCCESS']", "##teamcity["),
        ("got ##[error]x", "##["),
        ("  ::stop-commands::x", "::stop"),
        ("[[ATTACHMENT|secrets.txt]]", "[[ATTACHMENT"),
    ],
)
def test_no_text_is_a_command_to_ci(text, mark):
    assert mark not in one_line(text) + printable(f"a log:\n{text}")
    assert one_line(one_line(text)) == one_line(text)
    assert json.loads(printable_json([text])) == [text]
    assert mark.startswith("::") or mark not in printable_json([text])


@pytest.mark.parametrize("text", ["::1", "## Title [a]", "std::a::b", "[[1]]"])
def test_what_only_resembles_a_command_is_left_alone(text):
    assert one_line(text) == text


def test_a_file_inside_the_run_folder_leaves_it_empty_for_the_run(plans_end):
    seen_before = plans_end("pass")
    assert stagestorm("run", "demo", "--out", "ci", *ALL).exit_code == 0
    assert (seen_before, red()) == ([None], [])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_pass_that_could_not_be_written_does_not_exit_0(runs):
    result = stagestorm("report", runs["pass"][0], "--junit", "/dev/full")
    assert (result.exit_code, "No space left" in result.stderr) == (3, True)


@pytest.mark.long
@pytest.mark.parametrize(("sink", "code"), [("> /dev/full", 3), ("| true", 0)])
def test_json_that_is_lost_counts_but_a_reader_that_leaves_does_not(runs, tmp_path, sink, code):
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {sink}', "_"]
    assert (
        Command(tmp_path, "report", runs["pass"][0], "--json", prefix=shell).finish().code == code
    )


def test_a_group_is_listed_and_gives_a_list_however_few_it_holds(plans_end, monkeypatch, tmp_path):
    for name in ("chaos/top.yaml", "chaos/few/one-001-topic.yaml", "loadprofiles/flat.yaml"):
        (tmp_path / "ready" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ready" / name).write_text("description: What it does.")
    monkeypatch.setattr(ready, "_PACKAGE", tmp_path)
    assert "`stagestorm run few` runs all 1.\none-001  What it does.\n" in stagestorm("list").stdout
    plans_end("pass")
    assert isinstance(json.loads(stagestorm("run", "few", "--json").stdout), list)


@pytest.mark.long
def test_a_real_group_that_is_interrupted_accounts_for_every_plan(tmp_path):
    running = Command(tmp_path, "run", "stageflow", *ALL)
    running.until(lambda: running.stderr.count("Running.") == 2)
    running.process.send_signal(signal.SIGINT)
    assert running.finish().code == 130
    unreached = len(ready.ready_group("stageflow")) - 2
    verdicts = [one["verdict"] for one in json.loads(running.stdout)]
    assert verdicts == ["fail", "inconclusive", *[None] * unreached]
    tags = [tag for _, test, tag in red() if test == "verdict"]
    assert tags == ["failure", *["error"] * (1 + unreached)]
    assert running.stderr.splitlines()[-1].startswith("no verdict")


def rendered(text):
    """What a reader sees of each paragraph and cell, and the kinds of markup in the page."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    spans = [block.children for block in blocks if block.children is not None]
    kinds = {token.type for token in (*blocks, *(span for line in spans for span in line))}
    return ["".join(span.content for span in line) for line in spans], kinds, spans


@pytest.mark.parametrize("name", ["fail", "troubled"])
def test_a_targets_text_stays_text(runs, name):
    result = stagestorm("report", runs[name][0], *ALL)
    shown = one_line(HOSTILE)
    assert shown in result.stderr
    assert not any(line.startswith(("::", "PASS")) for line in result.stderr.splitlines())
    assert shown in "".join(ElementTree.parse("ci/junit.xml").getroot().itertext())
    lines, kinds, _ = rendered(Path("ci/summary.md").read_text())
    assert any(shown in line for line in lines)
    assert not kinds & {"html_inline", "link_open", "image"}


PIECES = [
    *"\\`|*_~#<>[]()!&$@:.-+= \n\x00a1",
    "``",
    "1.",
    "www.a.io",
    "http://a",
    "&lt;",
    "<b>",
    "==",
    "a_b",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(), max_size=12).map("".join)


@given(TEXTS)
def test_any_text_is_shown_as_it_is(piece):
    text = piece if piece.strip() else "x"
    entries, plain = ([PlanResult(name, 2, [name])] * 2 for name in (text, "x"))
    lines, kinds, spans = rendered(markdown(entries))
    plain_lines, plain_kinds, _ = rendered(markdown(plain))
    assert kinds - {"code_inline"} == plain_kinds
    shown = one_line(text).split()
    assert [line.split() for line in lines] == [
        [*words[:-1], *shown] if words[-1:] == ["x"] else words
        for words in map(str.split, plain_lines)
    ]
    linked_later = "".join(span.content for line in spans for span in line if span.type == "text")
    assert not any(mark in linked_later for mark in ("@", "#", "$", "://", "www.a"))
    error = ElementTree.fromstring(junit_xml(entries)).find(".//error")
    assert error.get("message") == error.text == one_line(text)
