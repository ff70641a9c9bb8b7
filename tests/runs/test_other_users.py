"""Another user tries every file, command line and socket of a run while it goes."""

import os
import re
import signal
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from command import Command, write_plan
from processes import alive
from strangers import as_stranger, fetch, needs_a_stranger

CASE, KEY = "PRIVATE-CASE-TEXT", "MOCK-key-4c1d9e77"
APP = """
def answer(question):
    if question.endswith("!"):
        raise ValueError(question)
    return question
"""
PLAN = f"""
    target: {{function: "desk:answer", actors: 1}}
    dependencies: {{llm: {{simulate: {{api: openai}}, env: OPENAI_BASE_URL}}}}
    cases: [{{input: {CASE}, metadata: {{token: "${{DESK_KEY}}"}}}}, {{input: {CASE}!}}]
    load: {{phases: [{{rate: 20/s, duration: 120s}}]}}
"""
# One harmless call to each of Ray's gRPC services.
RAY_CALLS = (
    "NodeInfoGcsService/GetAllNodeInfo",
    "NodeManagerService/GetSystemConfig",
    "ObjectManagerService/Pull",
    "CoreWorkerService/NumPendingTasks",
)
CANNOT_CONNECT = 7


def listening(processes, kind):
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections(kind)
            found |= {s.laddr for s in sockets if s.laddr and (kind == "unix" or not s.raddr)}
    return found


def ports_of(processes):
    return {address.port for address in listening(processes, "tcp")}


def ask_ray(port, call, *options):
    grpc = "--http2-prior-knowledge", "-H", "content-type: application/grpc", "-H", "te: trailers"
    url = f"http://127.0.0.1:{port}/ray.rpc.{call}"
    return fetch(url, *grpc, "--data-binary", "@-", *options, stdin=bytes(5))


def can_connect(path):
    asked = as_stranger("curl", "--max-time", 0.2, "--unix-socket", path, "http://localhost/")
    return asked.returncode != CANNOT_CONNECT


def readable_under(folder):
    """Each is tried by its name, as a folder that cannot be listed may still be entered."""
    paths = "\0".join(map(str, folder.rglob("*"))).encode()
    script = 'for path; do if test -r "$path" || test -w "$path"; then echo "$path"; fi; done'
    return as_stranger("xargs", "-0", "sh", "-c", script, "-", stdin=paths).stdout.decode().split()


def check_files(temp, processes):
    cases = next(path for path in temp.glob("*/cases*") if CASE.encode() in path.read_bytes())
    assert readable_under(temp) == []
    sockets = listening(processes, "unix")
    assert len(sockets) >= 5
    # An abstract socket has no path, and so no permissions.
    assert [path for path in sockets if not Path(path).is_relative_to(temp)] == []
    assert [path for path in sockets if can_connect(path)] == []

    # The control: with the folder opened, the same probes find the holes.
    scratch = cases.parent
    with socket.create_server(str(scratch / "control"), family=socket.AF_UNIX):
        (scratch / "control").chmod(0o777)
        assert not can_connect(scratch / "control")
        scratch.chmod(0o711)
        assert str(cases) in readable_under(temp)
        assert can_connect(scratch / "control")
        scratch.chmod(0o700)


def check_ray(processes, token):
    ports = ports_of(processes)
    assert len(ports) >= 5
    for port in ports:
        if " 401 " not in fetch(f"http://127.0.0.1:{port}/"):
            replies = "".join(ask_ray(port, call) for call in RAY_CALLS)
            # 12 is "no such service" and 16 "not authenticated".
            assert set(re.findall(r"grpc-status: (\d+)", replies)) - {"12"} == {"16"}, port
    [gcs] = ports_of(p for p in processes if p.name() == "gcs_server")
    with_token = ask_ray(gcs, RAY_CALLS[0], "-H", f"authorization: Bearer {token}")
    assert "grpc-status: 0" in with_token


def check_ports(run, ray):
    """Every other port is silent, or holds nothing of the run's data."""
    toxiproxy = run.member("-proxy-metrics").cmdline()
    assert fetch(f"http://127.0.0.1:{toxiproxy[toxiproxy.index('-port') + 1]}/version") == ""
    watch = re.search(r"Watch it at (\S+)", run.stdout + run.stderr)[1]
    assert CASE in fetch(f"{watch}events", patience_s=1.5)
    seen = ""
    for port in ports_of({run.process, *alive(run.family)} - ray):
        urls = [f"http://127.0.0.1:{port}{path}" for path in ("/", "/events", "/metrics")]
        seen += fetch(urls[0], "--fail-early", *urls[1:])
    assert "stagestorm_failures_total{" in seen
    assert [text for text in (CASE, KEY, watch.split("/")[3]) if text in seen] == []


@needs_a_stranger
@pytest.mark.long
@pytest.mark.cold
def test_another_user_gets_nothing_of_a_run_even_with_no_umask(tmp_path, toxiproxy):
    (write_plan(tmp_path, PLAN) / "desk.py").write_text(APP)
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as name:
        (temp := Path(name)).chmod(0o1777)
        run = Command(
            *(tmp_path, "run", "plan.yaml", "--out", "out", "--watch"),
            env={"TMPDIR": name, "DESK_KEY": KEY, "STAGESTORM_TOXIPROXY": str(toxiproxy)},
            prefix=["sh", "-c", 'umask 0 && exec "$@"', "-"],
        )
        try:
            run.until(lambda: run.answered() and "stagestorm_failures_total{" in run.metrics())
            processes = [run.process, *alive(run.family)]
            host = run.member("stagestorm.engine.ray_driver")
            ray = {host, *host.children(recursive=True)}
            token = next(temp.rglob("auth_token")).read_text()

            check_files(temp, processes)
            check_ray(ray, token)
            check_ports(run, ray)
            public = (f"/proc/{p.pid}/{part}" for p in processes for part in ("cmdline", "environ"))
            shown = as_stranger("cat", *public).stdout.decode(errors="replace")
            assert "ray_driver" in shown
            assert [text for text in (CASE, KEY, token) if text in shown] == []
        finally:
            os.kill(run.process.pid, signal.SIGINT)
            run.finish()
