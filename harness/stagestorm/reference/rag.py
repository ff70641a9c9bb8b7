"""The demo's RAG pipeline: guard, route, retrieve, generate, validate.

It is written as your own would be: it finds its dependencies in the environment, and knows
nothing of the load or the faults. Its stages are in `support_desk.py`.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from stageflow import Pipeline, TimeoutInterceptor, stage

from stagestorm.reference import support_desk as desk
from stagestorm.reference.corpus import FACTS
from stagestorm.reference.json_api import UnavailableError, open_session
from stagestorm.reference.keyword_index import KeywordIndex
from stagestorm.reference.vector_store import VectorStore
from stagestorm.stages import CircuitBreaker, FallbackChainStage, RetryStage

INTERCEPTORS = [TimeoutInterceptor()]
"""In place of Stageflow's seven defaults. The rest cost CPU, and are of no use here."""

_DOCUMENTS = [fact.document for fact in FACTS]


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline, using Chroma at CHROMA_URL and the LLM at OPENAI_BASE_URL.

    While Chroma is out, `hardened` answers from a local index, and `fragile` from nothing.

        async with build() as pipeline:
            results = await pipeline.run(input_text="How do I reset the Dune camera?")
            print(results["validate"].data["text"])
    """
    if variant not in ("hardened", "fragile"):
        raise ValueError(f"Unknown variant {variant!r}: use 'hardened' or 'fragile'.")
    is_hardened = variant == "hardened"
    chroma_url, llm_url = _address("CHROMA_URL"), _address("OPENAI_BASE_URL")

    async with open_session() as session:
        store = await VectorStore.seeded(session, chroma_url, "support-desk", _DOCUMENTS)
        search = desk.VectorSearch(store)
        retrieve = _with_fallback(search) if is_hardened else desk.BestEffortSearch(search)
        generate = RetryStage(
            desk.Generate(session, llm_url),
            attempts=4,
            attempt_timeout_s=3,
            retry_on=UnavailableError,
        )
        validate = desk.require_grounded if is_hardened else desk.require_not_empty
        yield Pipeline.from_stages(
            stage("guard", desk.guard, "guard"),
            stage("route", desk.route, "route", after="guard"),
            stage("retrieve", retrieve, "enrich", after="route"),
            stage("generate", generate, "transform", after=["route", "retrieve"]),
            stage("validate", validate, "guard", after=["retrieve", "generate"]),
            name=f"support-desk-{variant}",
        )


def _with_fallback(search: desk.VectorSearch) -> FallbackChainStage:
    primary = RetryStage(
        search,
        attempts=2,
        attempt_timeout_s=0.4,
        backoff_s=0.05,
        retry_on=UnavailableError,
    )
    return FallbackChainStage(
        {"primary": primary, "keywords": desk.KeywordSearch(KeywordIndex(_DOCUMENTS))},
        # A probe is one cheap search, so probing often costs little and recovery is quick.
        breaker=partial(CircuitBreaker, failures=5, reset_after_s=0.5),
    )


def _address(variable: str) -> str:
    if not os.environ.get(variable):
        raise ValueError(
            f"{variable} is not set: name it as the `env` of a dependency in the plan."
        )
    return os.environ[variable]
