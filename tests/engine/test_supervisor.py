import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from processes import alive, wait_until
from stagestorm.engine.services import answers, start_service
from stagestorm.errors import SetupError
from stagestorm.plan.dependencies import Service
from stagestorm.processes.supervisor import Supervisor
from stagestorm.processes.tree import ProcessTree

# A child, an orphan, a daemon in a session of its own, and one that ignores SIGTERM.
FAMILY = """
import os, signal, time
def linger():
    print(os.getpid(), flush=True); time.sleep(60); os._exit(0)
if not os.fork(): linger()
if not os.fork(): os._exit(0) if os.fork() else linger()
if not os.fork(): os.setsid(); os._exit(0) if os.fork() else linger()
signal.signal(signal.SIGTERM, signal.SIG_IGN); linger()
""".replace("print(os.getpid(), flush=True)", "os.write(1, b'%d ' % os.getpid())")


def pids_in(log):
    wait_until(lambda: log.exists() and len(log.read_text().split()) == 4)
    return [psutil.Process(int(pid)) for pid in log.read_text().split()]


def test_all_that_a_child_started_ends_with_it_and_nothing_else():
    async def scenario():
        with Supervisor() as supervisor:
            async with supervisor.start(
                "family", [sys.executable, "-c", FAMILY], grace_s=0.2
            ) as child:
                return pids_in(child.log), supervisor.scratch

    with subprocess.Popen(["sleep", "60"]) as stranger:
        family, scratch = asyncio.run(scenario())
        assert stranger.poll() is None
        stranger.kill()
    assert not alive(family)
    assert not scratch.exists()


def test_children_end_and_logs_are_masked_even_if_the_coordinator_is_killed(tmp_path):
    (tmp_path / "other.log").write_text("key=hunter22")
    script = f"""
import asyncio, pathlib, sys
from stagestorm.masking import Secrets
from stagestorm.processes.tree import ProcessTree
from stagestorm.processes.supervisor import Supervisor
async def main():
    with Supervisor(pathlib.Path({str(tmp_path)!r}), Secrets(["hunter22"])) as supervisor:
        async with supervisor.start("family", [sys.executable, "-c", {FAMILY!r}]) as child:
            print(child.log, flush=True)
            await asyncio.sleep(60)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as run:
        log = Path(run.stdout.readline().strip())
        family = pids_in(log)
        run.kill()
    wait_until(lambda: (tmp_path / "other.log").read_text() == "key=***")
    assert not alive(family)


def test_two_runs_never_reserve_the_same_port(monkeypatch):
    monkeypatch.setattr("stagestorm.processes.supervisor._PORTS", range(19_000, 19_200))
    with Supervisor() as one, Supervisor() as other:
        ports = [supervisor.reserve_port() for supervisor in (one, other) * 60]
    assert len(set(ports)) == 120


def serve(tmp_path, **service):
    async def scenario():
        with Supervisor() as supervisor:
            async with start_service(supervisor, "web", Service(**service), tmp_path) as running:
                return await answers("127.0.0.1", running.port, "/")

    return asyncio.run(scenario())


WEB = "{python} -m http.server {port} --bind 127.0.0.1 --directory {dir}"


def test_a_service_is_up_when_its_context_is_entered(tmp_path):
    assert serve(tmp_path, command=WEB, ready="/")


@pytest.mark.parametrize(
    ("service", "message"),
    [
        ({"command": "chrma run {port}"}, "'chrma' is not on PATH. Did you mean 'chroma'"),
        ({"command": "./absent {port}"}, "could not be started"),
        (
            {"command": "sh -c 'echo no licence; exit 3' {port}"},
            "exited with code 3.\n    no licence",
        ),
        ({"command": WEB, "ready": "/absent", "timeout": "1s"}, "not ready after 1s"),
    ],
)
def test_a_service_that_does_not_come_up_says_why(tmp_path, service, message):
    with pytest.raises(SetupError, match=message):
        serve(tmp_path, **service)


def test_a_processs_children_are_weighed_and_crash_with_it():
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        tree = ProcessTree(parent.pid, parent.create_time(), "mark")
        weighed = tree.resident_above(1), tree.resident_above(1e9), parent.memory_info().rss
        assert tree.crash()
        assert parent.stdout.read() == b""
    assert weighed[0] > weighed[2]
    assert weighed[1] is None
    wait_until(lambda: not alive([child]))
    assert not tree.crash()


def test_the_trees_are_those_of_live_children_that_are_not_trusted():
    async def scenario():
        with Supervisor() as supervisor:
            async with (
                supervisor.start("ours", ["sleep", "60"], grace_s=0, trusted=True) as ours,
                supervisor.start("theirs", ["sleep", "60"], grace_s=0) as theirs,
            ):
                assert [tree.leader_pid for tree in supervisor.trees()] == [theirs.pid]
                await theirs.kill()
                assert supervisor.trees() == []
                theirs.start()
                async with supervisor.adopt("adopted", ours.pid) as adopted:
                    assert supervisor.trees() == [theirs.tree, adopted.tree]
                assert not ours.running

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("mode", "used"), [(0o700, True), (0o1777, True), (0o777, False), (0o770, False)], ids=str
)
def test_scratch_is_private_and_never_where_another_user_could_swap_it(monkeypatch, mode, used):
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as outer:
        (temp := Path(outer, "t")).mkdir()
        Path(outer).chmod(mode)
        monkeypatch.setattr(tempfile, "tempdir", str(temp))
        umask = os.umask(0)
        try:
            with Supervisor() as supervisor:
                assert supervisor.scratch.stat().st_mode & 0o777 == 0o700
                assert supervisor.scratch.parent == (temp if used else Path("/tmp"))
        finally:
            os.umask(umask)
