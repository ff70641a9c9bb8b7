"""The stages of a support desk that answers questions from documents."""

import asyncio
import re
from dataclasses import dataclass

import aiohttp
from stageflow import StageContext, StageKind, StageOutput

from stagestorm.reference.json_api import post
from stagestorm.reference.keyword_index import KeywordIndex
from stagestorm.reference.text import keywords
from stagestorm.reference.vector_store import VectorStore

_TOP_K = 3
_INJECTION = re.compile(
    r"\b(ignore|disregard|forget|override)\b.{0,40}\b(instructions|rules)\b|\bsystem prompt\b",
    re.IGNORECASE | re.DOTALL,
)
_ROUTES = {
    "returns": keywords("refund return warranty"),
    "billing": keywords("price discount fee invoice"),
    "shipping": keywords("delivery ship warehouse"),
    "technical": keywords("battery reset firmware"),
}


def _question(ctx: StageContext) -> str:
    return ctx.snapshot.input_text or ""


async def guard(ctx: StageContext) -> StageOutput:
    """Stops the run at the plainest kind of prompt injection."""
    if _INJECTION.search(_question(ctx)):
        return StageOutput.cancel("The input looks like a prompt injection.")
    return StageOutput.ok()


async def route(ctx: StageContext) -> StageOutput:
    """Picks the team that the question is for."""
    words = keywords(_question(ctx))
    team = next((team for team, cues in _ROUTES.items() if cues & words), "general")
    ctx.try_emit_event("route.decided", {"stage": ctx.stage_name, "route": team})
    return StageOutput.ok(route=team)


@dataclass
class VectorSearch:
    name = "vector_search"
    kind = StageKind.ENRICH

    store: VectorStore

    async def execute(self, ctx: StageContext) -> StageOutput:
        return StageOutput.ok(documents=await self.store.search(_question(ctx), _TOP_K))


@dataclass
class KeywordSearch:
    name = "keyword_search"
    kind = StageKind.ENRICH

    index: KeywordIndex

    async def execute(self, ctx: StageContext) -> StageOutput:
        return StageOutput.ok(documents=self.index.search(_question(ctx), _TOP_K))


@dataclass
class BestEffortSearch:
    """The fragile pipeline's flaw: a failed search looks like one that found nothing."""

    name = "best_effort_search"
    kind = StageKind.ENRICH

    search: VectorSearch

    async def execute(self, ctx: StageContext) -> StageOutput:
        try:
            async with asyncio.timeout(0.4):
                return await self.search.execute(ctx)
        except Exception:
            return StageOutput.ok(documents=[])


@dataclass
class Generate:
    """Asks an OpenAI-style API to answer from the documents."""

    name = "generate"
    kind = StageKind.TRANSFORM

    session: aiohttp.ClientSession
    base_url: str

    async def execute(self, ctx: StageContext) -> StageOutput:
        team = ctx.inputs.require_from("route", "route")
        context = "\n".join(ctx.inputs.require_from("retrieve", "documents"))
        messages = [
            {"role": "system", "content": f"You work in {team} support. Quote the context."},
            {"role": "user", "content": f"Context:\n{context}\n\nQuestion: {_question(ctx)}"},
        ]
        url = f"{self.base_url.rstrip('/')}/chat/completions"
        reply = await post(self.session, url, {"model": "simulated", "messages": messages})
        return StageOutput.ok(text=reply["choices"][0]["message"]["content"])


async def require_grounded(ctx: StageContext) -> StageOutput:
    """Passes an answer only if one document holds all of its keywords."""
    text = ctx.inputs.require_from("generate", "text")
    documents = ctx.inputs.require_from("retrieve", "documents")
    claimed = keywords(text)
    if claimed and any(claimed <= keywords(document) for document in documents):
        return StageOutput.ok(text=text)
    return StageOutput.fail("The answer is not grounded in the retrieved documents.")


async def require_not_empty(ctx: StageContext) -> StageOutput:
    """Passes any answer at all."""
    text = ctx.inputs.require_from("generate", "text")
    return StageOutput.ok(text=text) if text else StageOutput.fail("The answer is empty.")
