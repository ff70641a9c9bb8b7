"""Process faults in real runs, on Ray."""

import signal

import psutil
import pytest

from command import run, start, steady
from processes import alive

pytestmark = [pytest.mark.long, pytest.mark.cold]

WEB = """
services:
  web: {command: "{python} -m http.server {port} --bind 127.0.0.1 --directory {dir}", ready: /}
dependencies:
  web: {service: web, env: WEB_URL}
"""


def times_of(events, kind):
    return list(events[events["type"] == kind]["at_s"])


def test_actors_are_squeezed_frozen_killed_and_replaced_and_the_run_can_pass(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{function: "app:takes_a_tenth", memory_limit: 500MB}}
        before_run: app:note_the_start
        consistent: true
        load: {steady("50/s", "24s")}
        faults:
          - {{name: full, type: memory_pressure, size: 100MB, start: 1s, duration: 2s}}
          - {{name: busy, type: cpu_pressure, actor: 1, share: 80%, start: 1s, duration: 2s}}
          - {{type: pause_actor, actor: 1, start: 4s, duration: 1s, every: 1500ms, until: 7s}}
          - {{type: kill_actor, start: 7s, duration: 2s}}
          - {{name: burst, type: memory_pressure, actor: 1, size: 600MB, start: 14s, duration: 2s}}
        expect: [error_rate < 10%]
        """,
    )
    assert (done.code, set(done.outcomes)) == (0, {"ok", "lost"}), done.stdout
    assert (tmp_path / "started").read_text() == "once\n"
    requests, events, samples = map(done.table, ("requests", "events", "resources"))

    def median(column, process, start_s, end_s):
        during = samples["at_s"].between(start_s, end_s)
        return samples[during & (samples["process"] == process)][column].median()

    def due(start_s, end_s):
        return requests[requests["due_s"].between(start_s, end_s)]

    assert median("rss_bytes", "actor-0", 2, 3) - median("rss_bytes", "actor-0", 4, 6) > 80e6
    assert median("cpu_percent", "actor-1", 1.5, 3) > median("cpu_percent", "actor-0", 4, 6) + 15
    for frozen in (due(4, 5), due(5.5, 6.5)):
        assert frozen[frozen["actor"] == 1]["latency_ms"].max() > 500
    assert set(due(7.8, 9)["actor"]) == {1}
    assert set(due(23, 24)["actor"]) == {0, 1}
    lives = events[events["type"].str.startswith("actor.")]
    assert list(lives[lives["actor"] == 0]["type"]) == ["actor.killed", "actor.replaced"]
    assert list(lives[lives["actor"] == 1]["type"][:2]) == ["actor.out_of_memory", "actor.replaced"]


def test_a_killed_service_comes_back_on_its_port(tmp_path):
    done = run(
        tmp_path,
        f"""{WEB}
target: {{function: "app:calls_its_dependency", actors: 1}}
load: {steady("20/s", "8500ms")}
faults:
  - {{type: kill_service, service: web, start: 1s, duration: 2s}}
  - {{type: kill_actor, start: 7500ms, duration: 1s}}
expect: [error_rate < 90%]
""",
    )
    # Its only actor is dead when the load ends. Nothing else is against it.
    unmet = [e["rule"] for e in done.summary["expectations"] if e["verdict"] != "pass"]
    assert (done.code, unmet, len(done.summary["reasons"])) == (3, ["up_at_end"], 1), done.stdout
    requests, (ready_s,) = (
        done.table("requests"),
        times_of(done.table("events"), "service.restarted"),
    )
    assert set(requests[requests["due_s"].between(2, 2.8)]["outcome"]) == {"error"}
    assert set(requests[requests["due_s"].between(ready_s, 7)]["outcome"]) == {"ok"}


def test_a_signal_in_mid_pause_leaves_nothing(tmp_path):
    running = start(
        tmp_path,
        f"""
        target: {{function: "app:echo"}}
        load: {steady("20/s", "30s")}
        faults:
          - {{type: pause_actor, actor: 0, start: 1s, duration: 25s}}
          - {{type: kill_actor, actor: 1, start: 500ms, duration: 25s}}
        """,
    )

    def frozen():
        for process in alive(running.family):
            try:
                if process.status() == psutil.STATUS_STOPPED:
                    return True
            except psutil.Error:
                continue
        return False

    running.until(frozen)
    running.process.send_signal(signal.SIGINT)
    assert running.finish().code == 130
