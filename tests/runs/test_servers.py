"""Real runs against real servers: as the target, and as its dependencies."""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import aiohttp
import asyncpg
import pandas as pd
import pytest

from command import Command, run, steady
from processes import wait_until
from stagestorm.engine.dependencies import start_dependencies
from stagestorm.outbound.guard import guarding
from stagestorm.plan.model import Plan
from stagestorm.processes.supervisor import Supervisor

APP = Path(__file__).with_name("servers_app.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "http-service"
PASSWORD = "tr0ub@dor/4nd:3"


def everything_saved_or_shown(done):
    texts = [done.stdout, done.stderr]
    for path in (path for path in done.out.rglob("*") if path.is_file()):
        is_table = path.suffix == ".parquet"
        texts.append(pd.read_parquet(path).to_csv() if is_table else path.read_text())
    return "\n".join(texts)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def postgres_url():
    # Debian keeps the server's programs off PATH.
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(folders))):
        pytest.skip("PostgreSQL was not found: install postgresql")
    port = free_port()
    url = f"postgresql://storm:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"

    async def is_up():
        try:
            await (await asyncpg.connect(url, ssl=False)).close()
        except (OSError, asyncpg.CannotConnectNowError):
            return False
        return True

    with tempfile.TemporaryDirectory() as folder:
        # It refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(folder, user)
        Path(folder, "password").write_text(PASSWORD)
        Path(folder, "password").chmod(0o644)
        options = {"cwd": folder, "user": user, "stdout": subprocess.DEVNULL}
        create = ["-Ddata", "-Ustorm", "-Amd5", "--pwfile=password", "--no-sync", "--no-locale"]
        subprocess.run([initdb, *create], check=True, **options)
        serve = ["-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with subprocess.Popen([Path(initdb).with_name("postgres"), *serve], **options) as server:
            try:
                wait_until(lambda: asyncio.run(is_up()), 60)
                yield url
            finally:
                server.terminate()


@pytest.mark.long
def test_postgres_and_redis_fail_in_turn_and_no_password_is_kept(tmp_path, postgres_url):
    if not shutil.which("redis-server"):
        pytest.skip("Redis was not found: install redis-server")
    done = run(
        tmp_path,
        f"""
        target: {{function: "{APP}:look_up", actors: 1}}
        services:
          redis:
            command: "redis-server --bind {{host}} --port {{port}} --dir {{dir}}
              --requirepass r3dis-0pen-sesame"
        dependencies:
          db: {{upstream: "${{DATABASE_URL}}", env: DATABASE_URL}}
          cache: {{service: redis, env: {{REDIS_URL: "redis://:r3dis-0pen-sesame@{{url}}"}}}}
        cases:
          - {{input: postgres, expect: {{$: true}}}}
          - {{input: redis, expect: {{$: true}}}}
        load: {steady("20/s", "8s")}
        faults:
          - {{name: db-down, type: disconnect, dependency: db, start: 2s, duration: 1.5s}}
          - {{name: cache-down, type: disconnect, dependency: cache, start: 5s, duration: 1.5s}}
        """,
        env={"DATABASE_URL": postgres_url},
    )
    assert (done.code, set(done.outcomes)) == (0, {"ok", "error"})
    requests = done.table("requests")
    errors = requests[requests["outcome"] == "error"]
    assert set(errors.loc[errors["due_s"] < 4, "case"]) == {0}
    assert set(errors.loc[errors["due_s"] >= 4, "case"]) == {1}
    assert set(requests.loc[requests["due_s"] > 7.25, "outcome"]) == {"ok"}
    text = everything_saved_or_shown(done)
    assert "postgresql://storm:***@127.0.0.1" in text
    assert "tr0ub" not in text
    assert "0pen-sesame" not in text


@pytest.mark.long
def test_the_example_survives_a_fault_on_its_own_address(tmp_path):
    done = Command(tmp_path, "run", EXAMPLE / "plan.yaml", "--out", "out").finish()
    assert (done.code, set(done.outcomes)) == (0, {"ok", "error"})
    requests = done.table("requests")
    errors = requests[requests["outcome"] == "error"]
    assert len(errors) > 30
    assert errors["due_s"].between(7, 10).all()
    assert (requests["status"] == 200).sum() >= done.outcomes["ok"] == done.summary["checked"]


def test_the_walk_shows_the_example_as_it_is():
    walk = (EXAMPLE.parents[1] / "docs" / "your-service.md").read_text()
    assert (EXAMPLE / "plan.yaml").read_text() in walk


@pytest.mark.long
def test_a_service_under_test_has_a_slow_dependency(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{http: {{service: front, url: /ask, body: "{{messages}}"}}, actors: 1}}
        services: {{front: {{command: "{{python}} {APP} front {{port}}"}}}}
        dependencies: {{llm: {{simulate: openai, env: LLM_URL}}}}
        cases: [{{input: Hello, expect: {{choices.0.message.content: {{not_empty: true}}}}}}]
        load: {steady("20/s", "4s")}
        faults: [{{type: latency, dependency: llm, delay: 300ms, start: 2s, duration: 2s}}]
        expect: [status_502 == 0, p50 > 300ms during latency]
        """,
    )
    assert (done.summary["reasons"], done.outcomes) == ([], {"ok": 80})


@pytest.mark.long
def test_the_tokens_of_a_stream_are_timed(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{openai: {{simulate: {{api: openai, latency: 200ms, token_delay: 20ms}}}}}}
        cases: [{{input: How long is the warranty?, expect: {{finish_reason: stop}}}}]
        load: {steady("40/s", "2s")}
        expect:
          - ttft_p50 > 100ms
          - ttft_p95 < 5s
          - token_gap_p50 > 10ms
          - tokens_per_s_p5 > 1
          - status_429 == 0
        """,
    )
    assert (done.code, done.outcomes) == (0, {"ok": 80})
    requests = done.table("requests")
    assert (requests["latency_ms"] - requests["first_token_ms"]).median() > 50


@pytest.mark.long
def test_a_key_that_the_server_echoes_is_not_kept(tmp_path):
    done = run(
        tmp_path,
        f"""
        target: {{openai: {{service: llm, model: m, api_key_env: PLAIN}}, actors: 1}}
        services: {{llm: {{command: "{{python}} {APP} echoes_the_key {{port}}"}}}}
        load: {steady("10/s", "1s")}
        expect: [status_401 == 10]
        """,
        env={"PLAIN": "0pen-sesame"},
    )
    assert (done.code, done.outcomes) == (1, {"error": 10})
    assert done.summary["expectations"][0]["verdict"] == "pass"
    text = everything_saved_or_shown(done)
    assert "Bearer ***" in text
    assert "0pen-sesame" not in text


def started(folder, then, **plan):
    """What `then` makes of the plan's dependencies once they are up, and what was said."""
    load, said = {"phases": [{"rate": "1/s", "duration": "1s"}]}, []

    async def main(supervisor):
        model = Plan.model_validate({"name": "test", "load": load, **plan})
        async with (
            guarding(supervisor) as guard,
            start_dependencies(supervisor, model, folder, said.append, guard) as dependencies,
        ):
            return await then(dependencies)

    with Supervisor() as supervisor:
        return asyncio.run(main(supervisor)), said


def test_a_service_reaches_each_dependency_but_itself_through_a_proxy(tmp_path, toxiproxy):
    async def then(dependencies):
        async with aiohttp.ClientSession() as session:
            question = [{"role": "user", "content": "Hello"}]
            async with session.post(f"{dependencies.origin}/ask", json=question) as reply:
                assert reply.status == 200
        assert dependencies.proxy_port is None
        await dependencies.stop()
        assert await dependencies.proxies.bytes_carried("llm") > 0
        return dependencies.env

    script = f'echo "$LLM_URL,$SELF" > seen; exec {{python}} {APP} front {{port}}'
    env, _ = started(
        tmp_path,
        then,
        target={"http": {"service": "front"}},
        services={"front": {"command": ["sh", "-c", script]}},
        dependencies={
            "self": {"service": "front", "env": "SELF"},
            "llm": {"simulate": "openai", "env": "LLM_URL"},
        },
    )
    assert (tmp_path / "seen").read_text() == f"{env['LLM_URL']},\n"


def test_a_target_that_is_down_gets_a_warning_and_no_proxy(tmp_path):
    async def then(dependencies):
        return dependencies.proxies, dependencies.origin

    found, said = started(tmp_path, then, target={"http": "http://127.0.0.1:1/"})
    assert found == (None, None)
    assert said == ["Warning: nothing answers at the target's address, 127.0.0.1:1."]
