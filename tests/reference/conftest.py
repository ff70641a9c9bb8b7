"""Real servers on loopback, each started once."""

import asyncio
import os
import sysconfig
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import pytest
from ruamel.yaml import YAML

from stagestorm.processes.supervisor import Supervisor, python_module


@pytest.fixture(scope="session")
def serve():
    """Starts a command with `--port` added, and gives its URL once `ready` answers."""
    started = AsyncExitStack()

    async def start(command, ready):
        port = supervisor.reserve_port()
        url = f"http://127.0.0.1:{port}"
        env = {**os.environ, "ANONYMIZED_TELEMETRY": "False"}
        child = await started.enter_async_context(
            supervisor.start(f"server-{port}", [*command, "--port", str(port)], env=env)
        )

        async def answers():
            try:
                async with aiohttp.request("GET", url + ready) as response:
                    return response.status == 200
            except aiohttp.ClientError:
                return False

        await child.until_ready(answers, timeout_s=60)
        return url

    with Supervisor() as supervisor, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield lambda command, ready: runner.run(start(command, ready))
        runner.run(started.aclose())


@pytest.fixture(scope="session")
def serve_llm(serve):
    command = python_module("stagestorm.reference.llm_server")
    return lambda options: serve([*command, *options.split()], "/health") + "/v1"


@pytest.fixture(scope="session")
def llm_url(serve_llm):
    return serve_llm("--latency-s 0 --token-delay-s 0.0 --concurrency 256 --seed 0")


@pytest.fixture(scope="session")
def narrow_llm_url(serve_llm):
    """Takes one call at a time, and a minute for each token after the first."""
    return serve_llm("--latency-s 0.05 --token-delay-s 60 --concurrency 1")


@pytest.fixture(scope="session")
def chroma_url(serve, tmp_path_factory):
    chroma = Path(sysconfig.get_path("scripts"), "chroma")
    folder = tmp_path_factory.mktemp("chroma")
    return serve([chroma, "run", "--path", folder, "--host", "127.0.0.1"], "/api/v2/heartbeat")


@pytest.fixture(scope="session")
def ready_plan():
    chaos = Path(__file__).parents[2] / "chaos"
    return lambda name: YAML(typ="safe").load(chaos / f"{name}.yaml")
