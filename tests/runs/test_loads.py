"""Real runs of each kind of load."""

import pytest

from command import Command, run, write_plan

pytestmark = pytest.mark.long


def test_a_profile_with_no_plan_file(tmp_path):
    write_plan(tmp_path, "")
    (tmp_path / "cases.csv").write_text("input;expect.$\nhi;hi\n007;007\n")
    flags = ("--function", "app:echo", "--load", "steps", "--base", "2/s", "--duration", "3s")
    done = Command(tmp_path, "run", *flags, "--cases", "cases.csv", "--out", "out").finish()
    assert (done.code, done.summary["checked"]) == (0, 222)
    assert [window["scheduled"] for window in done.summary["windows"].values()] == [2, 20, 200]


def test_a_trace_with_cases_from_a_generator(tmp_path):
    rows = (f"2024-05-01 10:00:{number:02},{number * 10}" for number in range(40))
    (tmp_path / "log.csv").write_text("\n".join(["TIMESTAMP,ContextTokens", *rows]))
    done = run(
        tmp_path,
        """
        target: {function: "app:token_count"}
        cases: app:numbered
        load: {trace: log.csv, speed: 20, workers: 2}
        expect: [ok(tag=odd) == 20]
        """,
    )
    assert (done.code, done.outcomes, done.summary["checked"]) == (0, {"ok": 40}, 40)
    assert sorted(done.table("requests")["due_s"]) == pytest.approx([n / 20 for n in range(40)])


def test_closed_loop_users_are_paced_by_the_target_and_labelled(tmp_path):
    done = run(
        tmp_path,
        """
        target: {function: "app:takes_a_tenth"}
        load: {users: 5, think: 100ms, duration: 3s}
        """,
    )
    assert (done.code, done.summary["loop"]) == (0, "closed")
    assert 25 <= done.outcomes["ok"] <= 5 * 16
    assert "PASS  plan (closed loop)" in done.stdout
    assert "closed loop" in (done.out / "report.html").read_text()
