"""A client for an OpenAI-style server."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

import aiohttp
from stageflow import StageContext

from benchmarks.explore.pipelines import desk

Ask = Callable[[str, Iterable[str]], Awaitable[str]]
"""Answers a question from documents, or raises ModelError."""


class ModelError(Exception):
    """No usable answer came in time."""


@asynccontextmanager
async def connect(variable: str = "OPENAI_BASE_URL") -> AsyncIterator[Ask]:
    url = f"{os.environ[variable]}/chat/completions"

    async def ask(question: str, documents: Iterable[str]) -> str:
        prompt = "\n".join([*documents, f"Question: {question}"])
        body = {"model": "small", "messages": [{"role": "user", "content": prompt}]}
        try:
            async with session.post(url, json=body, raise_for_status=True) as response:
                text: str = (await response.json())["choices"][0]["message"]["content"]
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            raise ModelError(repr(error)) from error
        if not text:
            raise ModelError("The reply is empty.")
        return text

    timeout = aiohttp.ClientTimeout(total=desk.CALL_TIMEOUT_S)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
        yield ask


def documents(ctx: StageContext) -> list[str]:
    """Given none, a model would make its answer up."""
    found: list[str] = ctx.inputs.get_from("retrieve", "documents")
    if not found:
        raise LookupError("Nothing was retrieved.")
    return found
