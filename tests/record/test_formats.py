"""Real runs of format 1: one finished, one killed, and three whose `run.json` holds sentences.

They are never regenerated: every later release must open them as they are.
"""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from stagestorm.engine.storage import open_run
from stagestorm.judge.verdict import judge
from stagestorm.record.journal import Journal, JournalEntry
from stagestorm.record.manifest import FORMAT, Manifest, Outline, Window
from stagestorm.record.problems import CoordinatorDied, Opaque
from stagestorm.record.reader import Recording

HERE = Path(__file__).parent


def test_a_run_of_format_1_opens_whole():
    summary = judge(Recording.open(HERE / "format-1")).as_json()
    assert summary["verdict"] == "fail"
    assert summary["reasons"] == [
        "p95 < 1s during steady: observed 1.11s.",
        "wrong == 0: observed 18.",
    ]
    assert summary["outcomes"].items() >= {"ok": 103, "blocked": 19, "wrong": 18}.items()
    assert round(summary["latency_ms"]["p95"]) == 1114
    assert summary["stages"]["retrieve"]["runs"] == 121
    assert summary["dependencies"]["llm"]["statuses"] == {"200": 121, "429": 14}
    assert summary["wrong_examples"][0]["faults"] == ["db-down"]
    assert round(summary["peak_memory_bytes"] / 1e6) == 149
    assert Recording.open(HERE / "format-1").resources["loop_lag_ms"].count() == 60


def test_a_killed_run_of_format_1_is_recovered_with_the_same_schedule(tmp_path):
    recovered = open_run(shutil.copytree(HERE / "format-1-killed", tmp_path / "run"))
    summary = judge(recovered)
    assert summary.verdict == "inconclusive"
    reason = recovered.manifest.cut_short
    assert (type(reason), round(reason.at_s, 1)) == (CoordinatorDied, 3.9)
    assert summary.reasons[0] == str(reason)
    outcomes = {name: count for name, count in summary.outcomes.items() if count}
    assert outcomes == {"ok": 51, "blocked": 10, "wrong": 18, "lost": 22, "unsent": 39}
    assert (summary.stages["retrieve"].runs, summary.dependencies["llm"].calls) == (69, 69)
    finished = Recording.open(HERE / "format-1")
    for column in ("due_s", "case"):
        assert np.allclose(recovered.column(column), finished.column(column))


SENTENCES = {
    "doubted": (
        "inconclusive",
        "The faults on db met no traffic: nothing reached it through its proxy. Is it up, and does "
        "the target take its address from `env`?",
    ),
    "aborted": ("fail", "Aborted at 0.5s by error > 3: observed 4."),
    "unsteady": (
        "inconclusive",
        "Not steady, so no fault was injected: p50 > 10s: observed 0.641ms.",
    ),
}


@pytest.mark.parametrize("name", SENTENCES)
def test_the_sentences_of_format_1_keep_their_verdict_also_once_saved_again(tmp_path, name):
    folder = shutil.copytree(HERE / "format-1-ended" / name, tmp_path / "run")
    for found in (1, FORMAT):
        summary = judge(open_run(folder))
        assert (summary.format, summary.verdict, summary.reasons[0]) == (found, *SENTENCES[name])
        Manifest.load(folder).save(folder)


def test_the_sentence_in_a_journal_of_format_1_is_kept(tmp_path):
    folder = shutil.copytree(HERE / "format-1-killed", tmp_path / "run")
    with (folder / "journal").open("rb+") as journal:
        journal.write(b"The disk was full.")
    assert judge(open_run(folder)).reasons[0] == "The disk was full."
    assert Manifest.load(folder).cut_short == Opaque("The disk was full.")


def old_outline(kind, family, aim):
    times = {"start_s": 0, "duration_s": 1}
    fault = {"name": "f", "kind": "fault", **times, "type": kind, "family": family, "aim": aim}
    windows = [{"name": "p", "kind": "phase", **times}, fault]
    return {"name": "old", "scheduled": 0, "timeout_s": 1, "windows": windows}


@pytest.mark.parametrize(
    ("kind", "family", "aim", "facts"),
    [
        *(
            (kind, "tcp", "db", {"on_dependency": True, "connections": "slowed"})
            for kind in ("latency", "bandwidth", "slice", "slow_close")
        ),
        ("disconnect", "tcp", "db", {"on_dependency": True, "connections": "broken"}),
        ("http_status", "http", "llm", {"on_dependency": True}),
        ("stage_error", "stage", "actor-1", {}),
        ("kill_actor", "process", "actor-1", {"kills": "actor", "actor": 1}),
        ("pause_actor", "process", "actor-0", {"actor": 0}),
        ("kill_service", "process", "db", {"kills": "service"}),
        ("memory_pressure", "process", "all actors", {"takes_memory": True}),
    ],
)
def test_a_fault_of_format_1_gains_the_facts_of_its_type(tmp_path, kind, family, aim, facts):
    stored = old_outline(kind, family, aim)
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "plan": stored}))
    with Journal(tmp_path, "xb+") as journal:
        journal.append(JournalEntry(outline=stored))
        (entry,) = journal.entries()
    right = (Window("p", "phase", 0, 1), Window("f", "fault", 0, 1, "", kind, family, aim, **facts))
    assert Manifest.load(tmp_path).plan.windows == entry.outline.windows == right


def test_a_fault_from_a_users_package_keeps_the_facts_that_it_was_saved_with(tmp_path):
    outline = msgspec.convert(old_outline("acme_jitter", "tcp", "db"), Outline)
    fault = msgspec.structs.replace(outline.faults[0], connections="slowed")
    outline = msgspec.structs.replace(outline, windows=(*outline.phases, fault))
    Manifest(plan=outline).save(tmp_path)
    assert Manifest.load(tmp_path).plan.faults == [fault]
