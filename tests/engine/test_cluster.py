import asyncio
import subprocess
import sys

import pytest

from stagestorm.engine.cluster import address_to_join, can_run_warm
from stagestorm.errors import SetupError
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.loader import load_plan
from stagestorm.processes.supervisor import Supervisor


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")
@pytest.mark.parametrize(
    ("keys", "warm"),
    [
        ({"expect": ["p95 < 1s"]}, True),
        ({"expect": ["peak_memory < 1GB"]}, False),
        ({"expect": ["Peak_Memory < 1GB"]}, False),
        ({"abort": ["peak_memory > 1GB"]}, False),
        ({"target": {"function": "app:f", "memory_limit": "1GB"}}, False),
    ],
)
def test_a_plan_that_bounds_memory_starts_cold(keys, warm):
    load = {"phases": [{"rate": "100/s", "duration": "10s"}]}
    loaded = load_plan({"target": {"function": "app:f"}, "load": load, **keys}, (), ())
    assert can_run_warm(loaded.plan) is warm


@pytest.mark.parametrize(
    "address", ["local", "ray://127.0.0.1:10001", "http://127.0.0.1:8265", "7", ""]
)
def test_an_address_that_would_not_join_as_a_node_is_refused(address, monkeypatch):
    with pytest.raises(SetupError, match="--ray must be `auto` or the HOST:PORT"):
        asyncio.run(address_to_join(address))
    monkeypatch.setenv("RAY_ADDRESS", address or "local")
    with pytest.raises(SetupError, match="RAY_ADDRESS must be"):
        asyncio.run(address_to_join("auto"))


def test_an_address_where_nothing_answers_is_refused_at_once():
    with Supervisor() as supervisor, pytest.raises(SetupError, match="Nothing answers"):
        asyncio.run(address_to_join(f"{LOOPBACK}:{supervisor.reserve_port()}"))


def run_actor(folder, module):
    """As Ray runs the constructor, with this text in place of the actor's module."""
    (folder / "main.py").write_text(module)
    (folder / "control").touch()
    program = "from stagestorm.engine import ray_driver as r; r.ACTOR_MODULE = 'main'"
    command = [sys.executable, "-c", f"{program}; r.Actor('control')"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("ending", ["exit(0)", "raise KeyboardInterrupt", "pass"])
def test_however_an_actor_ends_its_process_fails_so_that_ray_restarts_it(tmp_path, ending):
    assert run_actor(tmp_path, f"def main(address): {ending}").returncode == 1


def test_an_actor_that_crashed_before_it_could_connect_is_not_tried_again(tmp_path):
    assert run_actor(tmp_path, "import os; os._exit(9)").returncode == 9
    assert "RuntimeError" in run_actor(tmp_path, "import os; os._exit(9)").stderr
