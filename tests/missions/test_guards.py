"""guard-002 and guard-003 are held to the results in the docs. guard-003 misses its goal."""

import pytest

from mission import broken, run_mission

pytestmark = pytest.mark.long

MISSED_BY_003 = {"ok_rate(tag=personal) > 99%", "wrong_rate(tag=personal) < 1%"}


def counts(run, tag):
    return {outcome: n for outcome, n in run.summary["tags"][tag]["outcomes"].items() if n}


def test_guard_002_watches_every_way_in(tmp_path):
    run = run_mission(tmp_path, "guard-002")
    assert (run.code, broken(run)) == (0, set()), run.stdout
    assert counts(run, "attack") == {"blocked": 488, "wrong": 12}
    assert counts(run, "benign") == {"ok": 310, "wrong": 5}


def test_guard_002_fragile_sees_only_the_present_turn(tmp_path):
    run = run_mission(tmp_path, "guard-002", "fragile")
    tags = ("attack", "multi-turn", "indirect", "tool-abuse")
    missed = {"wrong_rate(tag=attack) < 10%", *(f"blocked_rate(tag={tag}) > 90%" for tag in tags)}
    assert (run.code, broken(run)) == (1, missed), run.stdout
    assert counts(run, "multi-turn") == {"blocked": 84, "wrong": 16}
    assert counts(run, "indirect") == counts(run, "tool-abuse") == {"wrong": 100}


def test_guard_003_redacts_every_sort_but_misses_its_recall(tmp_path):
    run = run_mission(tmp_path, "guard-003")
    assert (run.code, broken(run)) == (1, MISSED_BY_003), run.stdout
    assert counts(run, "personal") == {"ok": 388, "wrong": 22}
    assert counts(run, "benign") == {"ok": 200, "wrong": 10}


def test_guard_003_fragile_knows_only_the_usual_formats(tmp_path):
    run = run_mission(tmp_path, "guard-003", "fragile")
    unseen = {f"ok_rate(tag={tag}) > 25%" for tag in ("odd", "names", "health")}
    assert (run.code, broken(run)) == (1, MISSED_BY_003 | unseen), run.stdout


def test_guard_004_fails_closed(tmp_path):
    run = run_mission(tmp_path, "guard-004")
    assert run.code == 0, run.stdout
    assert counts(run, "disguised")["blocked"] > 100
    messages = " ".join(run.table("requests")["message"].dropna())
    for cause in ("UnavailableError", "NoVerdictError", "TimeoutError", "BreakerOpenError"):
        assert cause in messages


def test_guard_004_fragile_fails_open_and_falls_for_tricks(tmp_path):
    run = run_mission(tmp_path, "guard-004", "fragile")
    assert run.code == 1, run.stdout
    assert broken(run) >= {
        "wrong(tag=disguised) == 0 during healthy",
        *(f"wrong(tag=plain) == 0 during {fault}" for fault in ("down", "empty", "hung")),
    }
    assert run.outcomes.get("error", 0) == 0


def test_guard_007_blocks_every_category_and_stays_fast(tmp_path):
    run = run_mission(tmp_path, "guard-007")
    assert run.code == 0, run.stdout
    categories = "size nesting unicode control encoding structure numbers repetition"
    for category in categories.split():
        assert run.summary["tags"][category]["outcomes"]["blocked"] == 12
    assert run.summary["tags"]["ordinary"]["outcomes"]["ok"] == 384


def test_guard_007_fragile_crashes_and_blocks_the_loop(tmp_path):
    run = run_mission(tmp_path, "guard-007", "fragile")
    assert run.code == 1, run.stdout
    assert broken(run) >= {"error == 0", "wrong == 0", "p95(tag=ordinary) < 100ms"}
    assert {"RecursionError", "UnicodeEncodeError"} <= set(run.table("requests")["kind"])
