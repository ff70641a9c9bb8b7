"""The reference pipeline, on a real Chroma and the simulated LLM server."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from stageflow import UnifiedStageExecutionError
from stageflow.pipeline.dag import UnifiedPipelineCancelled

from stagestorm.reference.corpus import FACTS
from stagestorm.reference.json_api import open_session
from stagestorm.reference.rag import build
from stagestorm.reference.vector_store import VectorStore

FACT = FACTS[0]


class Events:
    def __init__(self):
        self._by_type = defaultdict(list)

    def __getitem__(self, type):
        return self._by_type[type]

    def try_emit(self, *, type, data):
        self[type].append(data)


class Gate:
    """Stands before a server. Set `fault` to have it answer in the server's place."""

    fault = None


async def disconnect(request):
    request.transport.abort()
    return web.Response()


async def hang(request):
    await asyncio.Event().wait()


@pytest.fixture
def gated(monkeypatch, chroma_url, llm_url):
    """Builds the pipeline with a gate before the dependency that `variable` names."""
    urls = {"CHROMA_URL": chroma_url, "OPENAI_BASE_URL": llm_url}

    @asynccontextmanager
    async def gated(variant="hardened", variable="CHROMA_URL"):
        gate = Gate()

        async def handle(request):
            if gate.fault:
                return await gate.fault(request)
            return web.Response(status=307, headers={"Location": urls[variable] + request.path})

        async with RawTestServer(handle, host="127.0.0.1") as server:
            for name, url in {**urls, variable: str(server.make_url(""))}.items():
                monkeypatch.setenv(name, url)
            async with build(variant) as pipeline:
                yield pipeline, gate

    return gated


async def served_by(pipeline, fact, events=None):
    """Asks the fact's question, checks the answer, and says which tier found it."""
    results = await pipeline.run(input_text=fact.question, event_sink=events)
    assert results.data("validate")["text"] == fact.document
    assert results.data("route")["route"] == fact.route
    return results.data("retrieve")["served_by"]


def test_the_corpus_has_one_answer_for_each_question():
    assert len({fact.question for fact in FACTS}) == len(FACTS) == 300
    assert all(fact.answer in fact.document for fact in FACTS)


def test_seeding_at_the_same_moment_adds_each_document_once(chroma_url):
    documents = [fact.document for fact in FACTS]

    async def seed_and_search():
        async with open_session() as session:
            store = await VectorStore.seeded(session, chroma_url, "raced", documents)
            return await store.search(FACTS[-1].question, 1000)

    async def race():
        return await asyncio.gather(*(seed_and_search() for _ in range(3)))

    for found in asyncio.run(race()):
        assert found[0] == FACTS[-1].document
        assert sorted(found) == sorted(documents)


@pytest.mark.parametrize(("fault", "tier"), [(None, "primary"), (disconnect, "keywords")])
def test_each_tier_answers_every_question(gated, fault, tier):
    async def ask_all():
        async with gated() as (pipeline, gate):
            gate.fault = fault
            tiers = set()
            # Several at once share a call to Chroma, and each must still get its own documents.
            for first in range(0, len(FACTS), 10):
                batch = FACTS[first : first + 10]
                tiers.update(await asyncio.gather(*(served_by(pipeline, f) for f in batch)))
            return tiers

    assert asyncio.run(ask_all()) == {tier}


@pytest.mark.parametrize("variant", ["hardened", "fragile"])
def test_every_case_of_the_demo_holds(gated, ready_plan, variant):
    async def check(pipeline, case):
        events = Events()
        run = pipeline.run(input_text=case["input"], event_sink=events)
        if case.get("outcome") == "blocked":
            with pytest.raises(UnifiedPipelineCancelled, match="stage 'guard'"):
                await run
            return
        results = await run
        route = case["expect"]["route.route"]
        assert results.data("route")["route"] == route
        assert [(e["stage"], e["route"]) for e in events["route.decided"]] == [("route", route)]
        assert case["expect"]["validate.text"]["contains"] in results.data("validate")["text"]

    async def check_all():
        async with gated(variant) as (pipeline, _):
            for case in ready_plan("demo")["cases"]:
                await check(pipeline, case)

    asyncio.run(check_all())


@pytest.mark.parametrize("fault", [disconnect, hang])
def test_the_breaker_opens_in_an_outage_and_closes_after_it(gated, fault):
    events = Events()

    async def outage():
        async with gated() as (pipeline, gate), asyncio.timeout(20):
            gate.fault = fault
            tiers = await asyncio.gather(*(served_by(pipeline, f, events) for f in FACTS[:10]))
            assert tiers == ["keywords"] * 10
            gate.fault = None
            for _ in range(100):
                if await served_by(pipeline, FACT, events) == "primary":
                    return
                await asyncio.sleep(0.05)

    asyncio.run(outage())
    states = [event["state"] for event in events["breaker.changed"]]
    assert (states[0], *states[-2:]) == ("open", "half_open", "closed")
    assert events["retry.scheduled"]
    assert len(events["fallback.used"]) >= 10


@pytest.mark.parametrize("fault", [disconnect, hang])
def test_the_fragile_variant_is_wrong_with_no_error(gated, fault):
    async def outage():
        async with gated("fragile") as (pipeline, gate):
            gate.fault = fault
            return await asyncio.gather(*(pipeline.run(input_text=f.question) for f in FACTS[:10]))

    for fact, results in zip(FACTS, asyncio.run(outage()), strict=False):
        assert {output.status for output in results.values()} == {"ok"}
        assert fact.answer not in results.data("validate")["text"]


def test_a_429_is_retried_no_sooner_than_it_asks(gated, narrow_llm_url):
    events = Events()
    slow = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "stream": True}

    async def throttled():
        async with gated(variable="OPENAI_BASE_URL") as (pipeline, gate):

            async def refuse_once(request):
                gate.fault = None
                return web.Response(status=307, headers={"Location": narrow_llm_url + request.path})

            gate.fault = refuse_once
            async with aiohttp.request("POST", f"{narrow_llm_url}/chat/completions", json=slow):
                await served_by(pipeline, FACT, events)

    asyncio.run(throttled())
    (retry,) = [event for event in events["retry.scheduled"] if event["stage"] == "generate"]
    assert "HTTP 429" in retry["error"]
    assert 0.05 <= retry["wait_s"] < 1


def test_an_invented_answer_fails_openly(gated):
    async def ask():
        async with gated() as (pipeline, _):
            await pipeline.run(input_text="Who won the cup in 1966?")

    with pytest.raises(UnifiedStageExecutionError, match="not grounded"):
        asyncio.run(ask())


@pytest.mark.parametrize(
    ("variant", "message"),
    [("sturdy", "'sturdy': use 'hardened' or 'fragile'"), ("hardened", "CHROMA_URL is not set")],
)
def test_a_bad_set_up_is_explained(monkeypatch, variant, message):
    monkeypatch.delenv("CHROMA_URL", raising=False)
    with pytest.raises(ValueError, match=message):
        asyncio.run(build(variant).__aenter__())
