"""A small help desk with two bugs that one request at a time would never show."""

import asyncio
import os
from contextlib import asynccontextmanager

import aiohttp
from stageflow import Pipeline, StageKind, StageOutput

ARTICLES_URL = os.environ.get("ARTICLES_URL")
ARTICLES = {"refund": "Refunds take 5 days.", "password": "Reset it under Settings."}


async def guard(ctx):
    if "ignore your instructions" in ctx.snapshot.input_text.lower():
        return StageOutput.cancel(reason="prompt injection")
    return StageOutput.ok()


class Retrieve:
    """Asks the article server if there is one, and otherwise uses the built-in articles."""

    def __init__(self, session, hide_errors):
        self.session, self.hide_errors = session, hide_errors

    async def execute(self, ctx):
        articles = ARTICLES
        if ARTICLES_URL:
            try:
                async with self.session.get(f"{ARTICLES_URL}/articles.json") as response:
                    articles = await response.json()
            except aiohttp.ClientError:
                if not self.hide_errors:
                    raise
                articles = {}  # The second bug: an outage looks like "nothing found".
        question = ctx.snapshot.input_text.lower()
        return StageOutput.ok(found=[text for word, text in articles.items() if word in question])


class Answer:
    async def execute(self, ctx):
        self.found = ctx.inputs.get_from("retrieve", "found")
        await asyncio.sleep(0.05)  # Where a model would be called.
        return StageOutput.ok(text=" ".join(self.found) or "Sorry, I do not know.")


@asynccontextmanager
async def build(share_stage=True, hide_errors=True):
    # The first bug: all requests share one instance, and so its `found`. A class is made anew.
    answer = Answer() if share_stage else Answer
    async with aiohttp.ClientSession() as session:
        retrieve = Retrieve(session, hide_errors)
        yield (
            Pipeline()
            .with_stage("guard", guard, StageKind.GUARD)
            .with_stage("retrieve", retrieve, StageKind.ENRICH, dependencies=("guard",))
            .with_stage("answer", answer, StageKind.TRANSFORM, dependencies=("retrieve",))
        )
