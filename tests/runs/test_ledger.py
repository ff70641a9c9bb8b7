"""Real runs, through Locust and Ray, of targets whose right result is known."""

import json
import os

import numpy as np
import pytest

from command import Command, run, start, steady


@pytest.mark.long
def test_a_target_that_freezes_still_gets_every_arrival_and_p99_shows_it(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{function: "app:freezes_once", actors: 1}}
        cases: ["{{request_id}}"]
        outbound: {{probes: 0}}
        load: {steady("100/s", "4s")}
        expect: [p99 < 500ms]
        """,
    )
    assert sorted(map(int, (tmp_path / "arrivals").read_text().split())) == list(range(400))
    assert (done.code, done.outcomes) == (1, {"ok": 400})
    assert done.summary["latency_ms"]["p99"] > 1900
    requests = done.table("requests")
    assert (requests["latency_ms"] > 1000).sum() >= 100
    assert requests["send_lag_ms"].median() < 250


@pytest.mark.long
def test_a_pipeline_that_never_answers_times_out_once_for_each_request(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{pipeline: "app:never_answers", timeout: 2s}}
        load: {steady("200/s", "1500ms")}
        expect: [p99 < 60s]
        """,
    )
    assert (done.code, done.outcomes) == (1, {"timeout": 300})
    assert done.summary["expectations"][0]["verdict"] == "fail"
    think = done.summary["stages"]["think"]
    assert (think["left_running"], think["statuses"]) == (300, {"unfinished": 300})


@pytest.mark.long
@pytest.mark.cold
def test_so_does_one_that_holds_its_event_loop_for_ever(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{function: "app:holds_the_loop_for_ever", timeout: 1s}}
        load: {steady("50/s", "1s")}
        """,
    )
    assert (done.code, done.outcomes) == (1, {"timeout": 50})


@pytest.mark.long
@pytest.mark.cold
def test_two_runs_at_once_of_targets_that_serve_nobody_both_fail(tmp_path):
    rest = f"load: {steady('200/s', '2s')}\nexpect: [p95 < 1s]"
    failing = start(tmp_path / "a", f"target: {{function: 'app:fails'}}\n{rest}")
    blocking = start(tmp_path / "b", f"target: {{pipeline: 'app:blocks_everything'}}\n{rest}")
    assert (failing.finish().code, failing.outcomes) == (1, {"error": 400})
    assert (blocking.finish().code, blocking.outcomes) == (1, {"wrong": 400})
    assert "400 × error (ConnectionError): no database" in failing.stdout
    assert "A guard refused 400 requests that should be answered." in blocking.stdout


@pytest.fixture(scope="module")
def sevens(tmp_path_factory):
    return run(
        tmp_path_factory.mktemp("sevens"),
        """
        target: {function: "app.py:wrong_on_sevens"}
        before_run: app:note_the_start
        cases: [{input: "{request_id}", expect: {number: "{request_id}"}}]
        load:
          base: 10/s
          workers: 2
          phases:
            - {name: calm, rate: 10x, duration: 1s}
            - {name: climb, rate: 10x, to: 110x, duration: 1s}
        metrics: {wrong_share: "app:wrong_share"}
        expect: [wrong_share < 20% during calm]
        """,
        env={"API_KEY": "sk-very-secret"},
    )


class TestATargetThatIsWrongOnAKnownSet:
    def test_yields_exactly_that_set(self, sevens):
        assert (sevens.code, sevens.outcomes) == (1, {"ok": 600, "wrong": 100})
        requests = sevens.table("requests")
        assert sorted(requests.query("outcome == 'wrong'")["id"]) == list(range(0, 700, 7))
        assert set(requests["actor"]) == {0, 1}
        assert sevens.summary["checked"] == 700

    def test_percentiles_equal_numpys_on_the_saved_rows(self, sevens):
        climb = sevens.table("requests").query("phase == 'climb'")
        reported = sevens.summary["windows"]["climb"]["latency_ms"]
        assert list(reported.values()) == list(
            np.percentile(climb["latency_ms"], [50, 95, 99, 100])
        )

    def test_its_output_goes_to_the_run_folder_with_keys_masked(self, sevens):
        logs = "".join(log.read_text() for log in (sevens.out / "logs").glob("actor-*.log"))
        for line in ("printed with ***", "complained", "logged", "from a child"):
            assert line in logs
            assert line not in sevens.stdout + sevens.stderr
        assert f"at home in {os.environ['HOME']}\n" in logs

    def test_the_plans_own_code_ran(self, sevens):
        assert (sevens.out.parent / "started").read_text() == "once\n"
        assert sevens.summary["expectations"][0]["observed"] == 0.15

    def test_report_says_the_same_from_the_folder_alone(self, sevens, tmp_path):
        before = sevens.summary
        (sevens.out / "summary.json").unlink()
        again = Command(tmp_path, "report", sevens.out).finish()
        assert again.code == 1
        assert again.stdout.splitlines()[:-1] == sevens.stdout.splitlines()[:-1]
        assert json.loads((sevens.out / "summary.json").read_text()) == before

    def test_out_never_overwrites_it(self, sevens, tmp_path):
        before = {path: path.read_bytes() for path in sevens.out.glob("*.*")}
        again = Command(
            tmp_path, "run", sevens.out.parent / "plan.yaml", "--out", sevens.out
        ).finish()
        assert (again.code, "never overwrites" in again.stderr) == (2, True)
        assert {path: path.read_bytes() for path in sevens.out.glob("*.*")} == before


@pytest.mark.long
@pytest.mark.cold
@pytest.mark.alone
def test_a_costly_check_is_not_blamed_on_the_target(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{function: "app:echo", actors: 1}}
        check: app:costly_check
        load: {steady("100/s", "2s")}
        expect: [p50 < 1ms]
        """,
    )
    requests = done.table("requests")
    assert requests["check_delay_ms"].median() > requests["latency_ms"].median() / 4
    assert done.summary["own_delay_ms"]["p50"] > requests["send_lag_ms"].median()


@pytest.mark.long
@pytest.mark.cold
def test_the_target_keeps_its_own_garbage_collection_and_may_choose_its_event_loop(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{function: "app:describes_its_process", actors: 1, event_loop: asyncio}}
        cases:
          - input: hi
            expect: {{loop: asyncio, own_heap_is_collected: true, leads_a_session: true}}
        load: {steady("2/s", "1s")}
        """,
    )
    assert (done.code, done.summary["checked"]) == (0, 2)
