"""Whole runs whose target calls what the plan does not declare."""

import json
import textwrap

import pytest

from command import Command, steady
from namespace import CountingServer, serving, two_machines

pytestmark = pytest.mark.long


def run(folder, app, plan, *args, **options):
    (folder / "app.py").write_text(textwrap.dedent(app))
    (folder / "plan.yaml").write_text(textwrap.dedent(plan))
    return Command(folder, "run", "plan.yaml", "--out", "out", *args, **options).finish()


@pytest.mark.cold
def test_a_c_driver_is_stopped_before_the_load(tmp_path):
    with two_machines() as (here, there), there.serving(5432, http=False) as database:
        app = f"""
            import contextlib, psycopg

            def answer(question):
                with contextlib.suppress(psycopg.Error):
                    psycopg.connect("host={there.host} sslmode=disable gssencmode=disable")
                return "fine"
        """
        plan = f"{{target: {{function: 'app:answer', actors: 1}}, load: {steady('200/s', '5s')}}}"
        stopped = run(tmp_path, app, plan, prefix=here.prefix)
    assert stopped.code == 2
    assert f"connected to {there.host}:5432" in stopped.stderr
    assert f"--allow-host {there.host}" in stopped.stderr
    assert 1 <= database.accepted <= 4
    assert not stopped.out.exists()


@pytest.mark.cold
def test_a_swallowed_refusal_under_load_ends_the_run_but_an_expected_one_does_not(tmp_path):
    with two_machines() as (here, there), there.serving() as paid:
        app = f"""
            import contextlib, itertools, httpx, requests

            with contextlib.suppress(OSError):
                requests.post("https://eu.telemetry.test/capture")
            calls = itertools.count()

            async def answer(question):
                if next(calls) > 20:
                    with contextlib.suppress(httpx.HTTPError):
                        await httpx.AsyncClient(verify=False).get("http://{there.host}:{paid.port}")
                return "fine"
        """
        plan = f"""
            target: {{function: 'app:answer', actors: 1}}
            outbound: {{expect_refused: ["*.telemetry.test"]}}
            load: {steady("20/s", "60s")}
        """
        stopped = run(tmp_path, app, plan, prefix=here.prefix)
    assert (stopped.code, paid.accepted) == (3, 0)
    (reason,) = stopped.summary["reasons"]
    assert reason.startswith(f"app.py:11 tried to connect to {there.host}:{paid.port}")
    assert stopped.outcomes["ok"] >= 20
    assert stopped.outcomes["unsent"] > 1000
    assert [(call["host"], call["fate"]) for call in stopped.summary["outbound"]] == [
        ("eu.telemetry.test", "expected"),
        (there.host, "refused"),
    ]


def test_check_reports_a_call_made_at_import(tmp_path):
    (tmp_path / "app.py").write_text(
        "import urllib.request\nurllib.request.urlopen('https://models.test/weights')\nanswer = str"
    )
    with two_machines() as (here, _):
        checked = Command(
            tmp_path, "check", "--function", "app:answer", prefix=here.prefix
        ).finish()
    assert checked.code == 2
    assert "app.py:2 tried to connect to models.test:443" in checked.stderr
    assert 'expect_refused: ["models.test"]' in checked.stderr


@pytest.fixture
def stranger():
    with serving(CountingServer(0, http=True, host="::ffff:127.0.0.1")) as server:
        yield server


CALLS_BOTH = """
    import itertools, os, urllib.request

    calls = itertools.count()

    def answer(question, port):
        urllib.request.urlopen(f"http://127.0.0.1:{port}/").close()
        if question == "llm":
            urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/models").close()
        return "right" if next(calls) else "cold"
"""


def plan_for(stranger, cases, outbound=None):
    return f"""
        target: {{function: 'app:answer', actors: 1, args: {{port: {stranger.port}}}}}
        dependencies: {{llm: {{simulate: openai, env: OPENAI_BASE_URL}}}}
        cases: {json.dumps(cases)}
        outbound: {json.dumps(outbound or {})}
        load: {steady("20/s", "60s" if outbound else "1s")}
    """


@pytest.mark.parametrize(("probes", "code", "most_calls"), [(3, 2, 1), (0, 3, 200)])
def test_a_bypassed_simulator_stops_the_run(tmp_path, stranger, probes, code, most_calls):
    stopped = run(tmp_path, CALLS_BOTH, plan_for(stranger, ["other"], {"probes": probes}))
    assert stopped.code == code
    said = stopped.stderr + stopped.stdout
    assert (
        f"never called the simulated llm, and called 127.0.0.1:{stranger.port} (from app.py:7)"
        in said
    )
    assert 1 <= stranger.accepted <= most_calls


def test_another_server_is_listed_and_a_wrong_first_answer_fails(tmp_path, stranger):
    cases = [{"input": question, "expect": {"$": "right"}} for question in "abcdefg"]
    # It is not among the first three to be sent.
    cases[2]["input"] = "llm"
    done = run(tmp_path, CALLS_BOTH, plan_for(stranger, cases))
    assert (done.code, done.outcomes) == (1, {"ok": 20})
    (reason,) = done.summary["reasons"]
    assert reason.startswith("wrong == 0: a single request before the load ended as wrong")
    (listed,) = (
        f["text"] for f in done.summary["findings"] if f["kind"] == "undeclared_dependency"
    )
    assert f"also called 127.0.0.1:{stranger.port} (from app.py:7). No fault" in listed


FAILS_OVER = """
    import contextlib, os, urllib.request

    def answer(question, port):
        urllib.request.urlopen(f"http://127.0.0.1:{port}/").close()
        for llm in ("PRIMARY", "BACKUP"):
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(os.environ[llm] + "/models").status

    def uploaded(rows):
        with contextlib.suppress(OSError):
            urllib.request.urlopen("https://metrics.test")
        return 1
"""


@pytest.mark.cold
def test_a_fallback_is_not_taken_for_bypassed_and_a_metric_is_guarded_too(tmp_path):
    with two_machines() as (here, _), here.serving() as cache:
        plan = f"""
            target: {{function: 'app:answer', actors: 1, args: {{port: {cache.port}}}}}
            dependencies:
              primary: {{simulate: openai, env: PRIMARY}}
              backup: {{simulate: openai, env: BACKUP}}
            load: {steady("20/s", "2s")}
            faults: [{{type: disconnect, dependency: primary, start: 1s, duration: 1s}}]
            metrics: {{uploaded: "app:uploaded"}}
            expect: [uploaded == 1]
        """
        done = run(tmp_path, FAILS_OVER, plan, prefix=here.prefix)
    assert (done.code, done.outcomes) == (3, {"ok": 40})
    (reason,) = done.summary["reasons"]
    assert reason.startswith("app.py:12 tried to connect to metrics.test:443")
