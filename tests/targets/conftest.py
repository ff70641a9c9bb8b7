"""Real servers on loopback, and a target that calls them as an actor would."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from serving import serve
from stagestorm.plan.model import Plan
from stagestorm.targets.base import CURRENT, ServerRoute, TargetCall, TargetContext, Trace

__all__ = ["serve"]


@dataclass
class Seen:
    method: str
    path: str
    headers: object
    body: str


@dataclass
class Called:
    seen: list = field(default_factory=list)
    results: list = field(default_factory=list)
    exchanges: list = field(default_factory=list)

    @property
    def result(self):
        return self.results[0]

    @property
    def exchange(self):
        return self.exchanges[0]


@asynccontextmanager
async def _serving(handler, seen, tls):
    async def handle(request):
        seen.append(Seen(request.method, request.raw_path, request.headers, await request.text()))
        return await handler(request)

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=1024).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def opened(target, route):
    plan = Plan.model_validate({"name": "x", "target": target, "load": {"users": 1}})
    return plan.target.kind.open(TargetContext(plan, {}, route, None))


async def _one(target, called, index, timeout_s, turn):
    CURRENT.set(trace := Trace(index))
    try:
        async with asyncio.timeout(timeout_s):
            result = await target.call(TargetCall(index, time.monotonic(), **turn))
    except TimeoutError:
        result = "timeout"
    called.results.append(result)
    called.exchanges.append(trace.exchange)


@pytest.fixture
def call(monkeypatch):
    """Calls a server that answers with `handler`. PORT in the url stands for its port."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def call(
        kind, settings, handler, input="hi", *, metadata=None, messages=(), times=1,
        together=False, timeout_s=20, tls=None, route=lambda port: ServerRoute(),
        before=lambda: None,
    ):  # fmt: skip
        called = Called()
        turn = {"input": input, "metadata": metadata or {}, "messages": list(messages)}

        async def main():
            async with _serving(handler, called.seen, tls) as port:
                own = (
                    settings if {"service", "simulate"} & {*settings} else {"url": _URL} | settings
                )
                if "url" in own:
                    own = own | {"url": own["url"].replace("PORT", str(port))}
                async with opened({kind: own}, route(port)) as target:
                    before()
                    calls = [_one(target, called, n, timeout_s, turn) for n in range(times)]
                    for batch in [calls] if together else ([one] for one in calls):
                        await asyncio.gather(*batch)

        asyncio.run(main())
        return called

    return call


_URL = "http://127.0.0.1:PORT/v1"
