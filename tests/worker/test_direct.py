"""One server stands for a dependency, and another for its proxy. Each answers with its name."""

import asyncio
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stagestorm.plan.model import Plan
from stagestorm.plan.target import Target
from stagestorm.targets.calling import as_async
from stagestorm.worker.build import import_code
from stagestorm.worker.direct import calling_directly
from stagestorm.worker.python_check import CheckClock, PythonCheck


@contextmanager
def server(name):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def do_GET(self):
            is_meant = self.headers["Host"].endswith(f":{self.server.server_port}")
            said = f"{name}{self.path}".encode() if is_meant else b"another host"
            self.send_response(200)
            self.send_header("Content-Length", str(len(said)))
            self.end_headers()
            self.wfile.write(said)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running.server_port
        running.shutdown()


@pytest.fixture
def heard(tmp_path, monkeypatch):
    """What the target and the check each get, when called in turn, twice."""
    monkeypatch.setattr(sys, "path", sys.path[:])

    async def in_turn(code):
        answer = as_async(code["target", "function"])
        check, said = PythonCheck(code["check",], CheckClock(1)), []
        for _ in range(2):
            said += [await answer("q"), await check.complaint("q", "a", {})]
        await as_async(getattr(sys.modules["app"], "close", lambda: None))()
        return said

    def heard(check, **modules):
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(f"import os\n{source}")
        with ExitStack() as stack:
            proxy, real = stack.enter_context(server("proxy")), stack.enter_context(server("real"))
            monkeypatch.setenv("URL", f"http://127.0.0.1:{proxy}/a?b=%20")
            monkeypatch.setenv("DB", "proxy")
            direct = {
                "origins": {f"127.0.0.1:{proxy}": f"http://127.0.0.1:{real}"},
                "env": {"DB": "real"},
            }
            code, problems, unsure = import_code(
                Plan.model_construct(
                    check=check, target=Target.model_validate({"function": "app:answer"})
                ),
                [str(tmp_path)],
                lambda it: stack.enter_context(calling_directly(direct, it, set(sys.modules))),
            )
            assert problems + unsure == []
            return asyncio.run(in_turn(code))

    yield heard
    for name in ("app", "judge", "helper"):
        sys.modules.pop(name, None)


SYNC = """{make}
def answer(q): return {get}
def check(input, output): return answer(input)
def close(): {close}
"""
ASYNC = """{make}
async def answer(q): return {get}
async def check(input, output): return await answer(input)
async def close(): await {close}
"""
URL = "os.environ['URL']"
CLIENTS = {
    **{
        name: SYNC.format(
            make=f"import {name}; c = {name}.{kind}()", get=f"c.get({URL}).text", close="c.close()"
        )
        for name, kind in (("httpx", "Client"), ("httpx2", "Client"), ("requests", "Session"))
    },
    **{
        f"async {name}": ASYNC.format(
            make=f"import {name}; c = {name}.AsyncClient()",
            get=f"(await c.get({URL})).text",
            close="c.aclose()",
        )
        for name in ("httpx", "httpx2")
    },
    "aiohttp": ASYNC.format(
        make="import aiohttp, functools; c = functools.cache(aiohttp.ClientSession)",
        get=f"await (await c().get({URL})).text()",
        close="c().close()",
    ),
    "urllib3": SYNC.format(
        make="import urllib3; c = urllib3.PoolManager()",
        get=f"c.request('GET', {URL}).data.decode()",
        close="c.clear()",
    ),
    "urllib": SYNC.format(
        make="from urllib.request import Request, urlopen",
        get=f"urlopen(Request({URL})).read().decode()",
        close="pass",
    ),
}
IN_TURN = ["proxy/a?b=%20", "real/a?b=%20"] * 2


@pytest.mark.parametrize("client", CLIENTS)
def test_even_a_client_shared_with_the_target_takes_only_the_check_past_the_proxy(heard, client):
    assert heard("app:check", app=CLIENTS[client]) == IN_TURN


def test_a_thread_that_the_check_starts_is_the_checks(heard):
    judge = """import app, concurrent.futures
def check(input, output):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(lambda: app.answer(input)).result()"""
    assert heard("judge.py:check", app=CLIENTS["urllib"], judge=judge) == IN_TURN


APP = "def answer(q): return os.environ['DB']\n"


@pytest.mark.parametrize(
    ("check", "modules"),
    [
        ("judge:check", {"judge": "db = os.environ['DB']\ndef check(input, output): return db"}),
        ("judge:check", {"judge": "def check(input, output): return os.getenv('DB')"}),
        ("app:check", {"app": APP + "def check(input, output): return os.environ.get('DB')"}),
    ],
)
def test_for_other_protocols_the_check_reads_the_real_address(heard, check, modules):
    assert heard(check, **{"app": APP, **modules}) == ["proxy", "real"] * 2


def test_a_module_that_the_check_imports_first_gives_the_target_no_way_round(heard):
    modules = {
        "helper": "db = os.environ['DB']",
        "app": "def answer(q):\n    import helper\n    return helper.db",
        "judge": "import helper\ndef check(input, output): return helper.db",
    }
    assert heard("judge:check", **modules) == ["proxy"] * 4
