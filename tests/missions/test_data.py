"""The missions on chunks, batches, duplicates, filters and drift, each run for real twice."""

import re

import pytest

from mission import broken, run_mission

pytestmark = pytest.mark.long


def passed(folder, name, *flags):
    run = run_mission(folder, name, "hardened", *flags)
    assert run.code == 0, run.stdout + run.stderr
    assert run.summary["checked"] == run.summary["scheduled"] - run.outcomes.get("error", 0)
    return run


def failed(folder, name):
    run = run_mission(folder, name, "fragile")
    assert run.code == 1, run.stdout + run.stderr
    return run


def tagged(run, tag):
    return {name: n for name, n in run.summary["tags"][tag]["outcomes"].items() if n}


@pytest.mark.alone  # Its peak takes most of a core, and must be kept up with.
def test_chunks_come_back_whole_or_fail_openly(tmp_path):
    run = passed(tmp_path, "transform-005", "--set", "outbound.probes=0")
    assert run.outcomes == {"ok": 304, "degraded": 64, "error": 64}
    errors = run.table("requests").query("outcome == 'error'")["message"]
    assert errors.str.contains("1 missing").sum() == errors.str.contains("1 corrupt").sum() == 32
    log = (run.out / "logs" / "actor-0.log").read_text()
    speeds = [float(figure) for figure in re.findall(r"([\d.]+) MB/s", log)]
    allocations = [float(figure) for figure in re.findall(r"([\d.]+) times", log)]
    assert (len(speeds), len(allocations)) == (16, 16)
    assert min(speeds) > 10
    assert 1 < min(allocations) <= max(allocations) < 3


def test_lost_and_oversized_chunks_are_caught(tmp_path):
    run = failed(tmp_path, "transform-005")
    assert broken(run) >= {
        "oversized == 0",
        "wrong(tag=edge) == 0",
        "error_rate(tag=dropped) == 100%",
        "error_rate(tag=corrupted) == 100%",
    }
    assert tagged(run, "dropped")["wrong"] > 20
    assert tagged(run, "fixed") == {"ok": 48}


def kinds(run, *tags_by_case):
    """The kinds of wrong answer for each tag, where the cases take the tags in turn."""
    wrong = run.table("requests").query("outcome == 'wrong'")
    tags = wrong["case"].map(lambda case: tags_by_case[case % len(tags_by_case)])
    return {tag: set(rows["kind"]) for tag, rows in wrong.groupby(tags)}


def test_batches_are_finished_with_each_payment_once(tmp_path):
    run = passed(tmp_path, "transform-008")
    assert run.outcomes == {"ok": 300, "error": 60}
    # Two tags have 60 batches each that take a second pass, and the fault adds more.
    assert run.table("events").query("type == 'retry.scheduled'")["request"].nunique() > 2 * 60


def test_partial_batches_and_double_payments_are_caught(tmp_path):
    run = failed(tmp_path, "transform-008")
    assert broken(run) >= {
        "wrong(tag=mid-batch) == 0",
        "wrong(tag=reply-lost) == 0",
        "wrong(tag=sent-twice) == 0",
        "wrong(tag=corrected) == 0",
        "error_rate(tag=hopeless) == 100%",
    }
    complaints = run.table("requests")["expected"]
    assert complaints.str.contains("a receipt for each").sum() >= 2 * 60
    assert complaints.str.contains("was made 2 times").sum() > 60


@pytest.mark.alone  # Its plan bounds the latency at 50 ms.
def test_overlaps_and_duplicates_are_counted_exactly(tmp_path):
    assert passed(tmp_path, "enrich-009").outcomes == {"ok": 820}


def test_miscounts_and_kept_duplicates_are_caught(tmp_path):
    run = failed(tmp_path, "enrich-009")
    assert broken(run) >= {f"wrong(tag={tag}) == 0" for tag in ("overlap", "exact", "fuzzy")}
    found = kinds(run, "overlap", "exact", "fuzzy", "distinct", "mixed")
    assert found["overlap"] == {"check:chunk.chunks"}
    assert found["exact"] == {"check:dedupe.exact"}
    assert found["fuzzy"] == {"check:dedupe.fuzzy"}
    assert "distinct" not in found


def test_filters_give_the_right_sets_and_invalid_ones_never_reach_chroma(tmp_path):
    run = passed(tmp_path, "enrich-010")
    assert run.outcomes == {"ok": 324, "error": 36}
    calls = run.table("calls").query("at_s >= 0")
    assert calls[calls["path"].str.endswith("/get")]["status"].tolist() == [200] * 324


def test_an_empty_answer_to_an_invalid_filter_is_caught(tmp_path):
    run = failed(tmp_path, "enrich-010")
    assert broken(run) >= {"wrong(tag=bad-operator) == 0", "unnamed == 0"}
    assert tagged(run, "valid") == {"ok": 324}
    assert tagged(run, "invalid") == {"wrong": 36}
    assert (run.table("calls")["status"] >= 400).sum() > 10


def test_each_drift_is_flagged_until_it_is_repaired(tmp_path):
    run = passed(tmp_path, "enrich-002")
    assert tagged(run, "steady") == {"ok": 120}
    assert run.summary["windows"]["repaired"]["outcomes"]["ok"] == 80


def test_wrong_neighbours_are_caught(tmp_path):
    run = failed(tmp_path, "enrich-002")
    drifts = ("new-embedder", "desynced", "half-embedded")
    assert broken(run) >= {f"wrong(tag={tag}) == 0 during drifted" for tag in drifts}
    assert tagged(run, "steady") == {"ok": 120}
    assert run.summary["windows"]["repaired"]["outcomes"]["ok"] == 80
