"""Runs each peer, tuned, and returns the work that it did."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.processes import CORES, ROOT, Child, NotMeasured, Usage, Work, module, started
from benchmarks.targets import QUESTION

_BACKLOG = 256
_USERS = 50
_ONLY_LOOPBACK = ["unshare", "--map-root-user", "--net"]
_ONLY_LOOPBACK += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


class Server(NamedTuple):
    child: Child
    urls: Sequence[str]
    enter: Sequence[str] = ()
    """What runs a command in its network namespace."""


@contextmanager
def http_server() -> Iterator[Server]:
    with started(module("benchmarks.peers.http_server")) as child:
        yield Server(child, [f"http://127.0.0.1:{child.hear()['port']}"])


def bare_stageflow(seconds: float) -> dict[int, Work]:
    """On every core, by the number of runs at once: the one that did best, and a backlog."""
    with ExitStack() as stack:
        command = module("benchmarks.peers.bare_stageflow")
        children = [stack.enter_context(started(command)) for _ in range(CORES)]

        def count(at_once: int) -> int:
            for child in children:
                child.tell(at_once)
            return sum(child.hear()["done"] for child in children)

        def attempt(at_once: int, for_s: float) -> Work:
            done, before = count(at_once), Usage.so_far(*children)
            time.sleep(for_s)
            return Work(count(at_once) - done, Usage.so_far(*children) - before)

        best = min((1, 4, 16, 64), key=lambda at_once: attempt(at_once, seconds / 8).cpu_us())
        return {best: attempt(best, seconds), _BACKLOG: attempt(_BACKLOG, seconds / 2)}


def fast_http_user(server: Server, seconds: float, rate: float = 0) -> Work:
    """One Locust process, paced to `rate` or else flat out."""
    command = module("locust", "-f", ROOT / "benchmarks/peers/locustfile.py", "--headless")
    command += ["--only-summary", f"--users={_USERS}", f"--spawn-rate={_USERS}"]
    command += [f"--run-time={seconds + 10:.0f}"]
    settings = {
        "BENCH_URLS": " ".join(server.urls),
        "BENCH_PER_USER_PER_S": str(rate / _USERS),
        "BENCH_SECONDS": str(seconds),
    }
    with started([*server.enter, *command], settings) as locust:
        first, before = locust.hear(), _usage(locust, server)
        last, after = locust.hear(), _usage(locust, server)
    if last["failed"] or last["done"] == first["done"]:
        raise NotMeasured(f"Locust had {last['failed']:,} failures in {last['done']:,} requests")
    return Work(last["done"] - first["done"], after - before)


def vegeta(server: Server, seconds: float, rate: float) -> Work:
    if not (program := shutil.which("vegeta")):
        raise NotMeasured("vegeta is not on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        body, aim, results = (Path(scratch, name) for name in ("body", "targets", "results"))
        body.write_text(json.dumps({"question": QUESTION}))
        aim.write_text(f"POST {server.urls[0]}/\nContent-Type: application/json\n@{body}\n")
        options = [f"-targets={aim}", f"-output={results}", f"-rate={rate:.0f}"]
        with started([program, "attack", *options, f"-duration={seconds + 1.5}s"]) as child:
            time.sleep(1)
            before = _usage(child, server)
            time.sleep(seconds)
            usage = _usage(child, server) - before
            if child.process.wait():
                raise child.failure()
        report = json.loads(subprocess.check_output([program, "report", "-type=json", results]))
    if report["success"] < 1:
        raise NotMeasured(f"Vegeta had failures: {report['errors']}")
    return Work(round(report["throughput"] * usage.seconds), usage)


def _usage(client: Child, server: Server) -> Usage:
    def role(process: psutil.Process) -> str:
        return "peer" if process == client.process else "server"

    return Usage.so_far(client, server.child, role=role)


def ray_serve(
    python: str, replicas: Sequence[int], seconds: float, *, direct: bool
) -> dict[int, Work]:
    """Locust flat out into Ray Serve, for each number of replicas."""
    for check, why in (
        ([python, "-c", "import ray.serve"], f"{python} has no ray[serve]; see --serve-python"),
        ([*_ONLY_LOOPBACK, "true"], "it needs a network namespace, which `unshare` could not make"),
    ):
        if not shutil.which(check[0]) or subprocess.run(check, capture_output=True).returncode:
            raise NotMeasured(why)
    tried = {}
    with _ray_scratch() as scratch:
        mode = "direct" if direct else "proxy"
        command = module("benchmarks.peers.ray_serve", scratch, mode, python=python)
        with started([*_ONLY_LOOPBACK, *command]) as serve:
            enter = ["nsenter", f"--target={serve.process.pid}", "--user", "--net"]
            enter += ["--preserve-credentials"]
            for count in replicas:
                serve.tell(count)
                tried[count] = fast_http_user(Server(serve, serve.hear()["urls"], enter), seconds)
    return tried


def bare_ray() -> float:
    """The seconds from the command until `ray.init` returns."""
    with _ray_scratch() as scratch:
        began_at = time.monotonic()
        with started(module("benchmarks.peers.bare_ray", scratch)) as child:
            return float(child.hear()["returned_at"]) - began_at


def _ray_scratch() -> tempfile.TemporaryDirectory[str]:
    # Ray's sockets go in it, and their paths must be short.
    return tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
