"""A run keeps what it recorded when its own process is killed, and when its disk fills."""

import re
import shutil
import subprocess

import pytest

from command import Command, start, steady, write_plan
from processes import alive, wait_until

pytestmark = pytest.mark.long

PER_S = 200


@pytest.mark.cold
def test_a_killed_run_leaves_no_process_and_is_recovered(tmp_path):
    running = start(
        tmp_path, f"target: {{function: 'app:echo'}}\nload: {steady(f'{PER_S}/s', '60s')}"
    )
    running.until(lambda: running.answered() >= 2 * PER_S)
    too_soon = Command(tmp_path / "out" / "logs", "report", running.out).finish()
    assert (too_soon.code, "still going" in too_soon.stderr) == (2, True)
    seen = running.until(running.answered)
    running.process.kill()
    running.process.wait()
    assert len(running.family) > 5
    wait_until(lambda: not alive(running.family), 30)

    report = Command(tmp_path, "report", "out").finish()
    assert (report.code, report.summary["verdict"]) == (3, "inconclusive")
    assert "was killed" in report.summary["reasons"][0]
    assert report.outcomes.keys() == {"ok", "lost", "unsent"}
    assert report.outcomes["ok"] >= seen
    assert sorted(report.table("requests")["id"]) == list(range(60 * PER_S))
    assert len(report.table("resources"))
    assert not (report.out / "journal").exists()


def small_disk(megabytes):
    """A prefix that gives a command a `disk` of its own, and afterwards copies `disk/out` out."""
    for unshare in (["unshare", "--mount"], ["unshare", "--mount", "--map-root-user"]):
        trial = [*unshare, "mount", "-t", "tmpfs", "none", "/mnt"]
        if shutil.which("unshare") and not subprocess.run(trial, check=False).returncode:
            script = f"""
                mkdir disk && mount -t tmpfs -o size={megabytes}m none disk || exit 99
                "$@"; code=$?
                [ -e disk/out ] && cp -r disk/out out
                exit $code
            """
            return [*unshare, "sh", "-c", script, "sh"]
    return pytest.skip("a mount namespace cannot be made here")


def run_on(folder, megabytes, plan):
    command = ("run", "plan.yaml", "--out", "disk/out")
    return Command(write_plan(folder, plan), *command, prefix=small_disk(megabytes)).finish(120)


FLOODS = """
import sys

def floods(number):
    if int(number) > 300:
        sys.stderr.write("key=hunter22hunter22 " + "x" * 100_000 + "\\n")
    return number
"""


def test_a_full_disk_stops_the_run_and_keeps_what_it_had(tmp_path):
    (tmp_path / "noisy.py").write_text(FLOODS)
    plan = f"""
        target: {{function: "noisy:floods", actors: 1}}
        cases: [{{input: "{{request_id}}", metadata: {{api_key: hunter22hunter22}}}}]
        load: {steady(f"{PER_S}/s", "5m")}
        """
    done = run_on(tmp_path, 12, plan)
    assert (done.code, done.summary["verdict"]) == (3, "inconclusive")
    assert re.search(
        "disk .* was full.* not the target's fault, but logs/actor-0.log",
        done.summary["reasons"][0],
    )
    assert done.outcomes["ok"] > 300 - PER_S
    assert done.outcomes["unsent"] > 50_000
    assert len(done.table("requests")) == 300 * PER_S
    assert (done.out / "report.html").exists()
    log = (done.out / "logs" / "actor-0.log").read_text()
    assert "key=***" in log
    assert "hunter22hunter22" not in log


def test_with_no_room_to_finish_it_is_still_judged_and_later_recovered(tmp_path):
    """The rows of the requests that were never sent do not fit either."""
    (tmp_path / "noisy.py").write_text(FLOODS)
    plan = """
        target: {function: "noisy:floods", actors: 1}
        cases: ["{request_id}"]
        load: {phases: [{name: steady, rate: 500/s, duration: 1400s}]}
        """
    done = run_on(tmp_path, 5, plan)
    assert (done.code, "was full" in done.stdout) == (3, True)
    assert (done.out / "journal").exists()
    report = Command(tmp_path, "report", "out").finish()
    assert (report.code, "was full" in report.summary["reasons"][0]) == (3, True)
    assert len(report.table("requests")) == 700_000


def test_a_disk_too_small_to_start_on_is_refused_before_any_load(tmp_path):
    done = run_on(tmp_path, 1, f"target: {{function: 'app:echo'}}\nload: {steady('5/s', '1s')}")
    assert (done.code, "was full" in done.stderr) == (2, True)
    assert not done.out.exists()
