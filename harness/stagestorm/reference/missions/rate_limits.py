"""work-004: eight providers, each of which says 429 in its own way."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from stageflow import BaseInterceptor, Pipeline, StageContext, StageOutput, TimeoutInterceptor

from stagestorm.reference.json_api import UnavailableError, open_session
from stagestorm.reference.missions.provider import Provider, address
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import RateLimitInterceptor, RetryStage

if TYPE_CHECKING:
    import pandas as pd

_PROVIDERS = ("bucket", "fixed", "sliding", "dated", "garbled", "zero", "endless", "paced")


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline. A request names its provider, which is at `NAME_URL`."""
    async with open_session() as session:
        calls = {}
        for name in _PROVIDERS:
            ask = partial(_ask, Provider(session, address(f"{name.upper()}_URL")))
            # A budget for each, so that one provider's outage does not spend another's retries.
            patient = RetryStage(
                ask, attempts=3, backoff_s=0.4, max_wait_s=3, budget=1, retry_on=UnavailableError
            )
            calls[name] = partial(_at_once, ask) if is_fragile(variant) else patient.execute

        async def generate(ctx: StageContext) -> StageOutput:
            return await calls[ctx.snapshot.metadata["provider"]](ctx)

        yield Pipeline().with_stage("generate", generate, "work")


def interceptors() -> list[BaseInterceptor]:
    """Each provider's contract allows 16 calls a second. Most turn out to allow less."""
    limit = RateLimitInterceptor(
        16, stages=["generate"], burst=2, max_wait_s=2, key=lambda ctx: ctx.metadata["provider"]
    )
    return [limit, TimeoutInterceptor()]


async def _ask(provider: Provider, ctx: StageContext) -> StageOutput:
    order = ctx.snapshot.input_text
    context, question = f"Parcel {order} has shipped.", f"Where is parcel {order}?"
    return StageOutput.ok(await provider.ask(context, question))


async def _at_once(
    ask: Callable[[StageContext], Awaitable[StageOutput]], ctx: StageContext
) -> StageOutput:
    """The flaw: ten attempts, with no wait between them."""
    for _ in range(9):
        with suppress(UnavailableError):
            return await ask(ctx)
    return await ask(ctx)


def cases() -> Iterator[dict[str, Any]]:
    """An eighth for each provider: evenly spread, but for `paced`, which gets ten in a row."""
    for name in itertools.cycle([*_PROVIDERS[:-1]] * 10 + ["paced"] * 10):
        yield {
            "input": "A{request_id}",
            "metadata": {"provider": name},
            "tags": [name],
            "expect": {"generate.text": "Parcel A{request_id} has shipped."},
        }


def spread_ms(rows: "pd.DataFrame") -> float:
    """The interquartile range of the latency. Waits with no jitter would all be alike."""
    return float(rows["latency_ms"].quantile(0.75) - rows["latency_ms"].quantile(0.25))


def unexplained(rows: "pd.DataFrame") -> int:
    """Errors that do not say both that retrying was given up, and what the provider said."""
    messages = rows.loc[rows["outcome"] == "error", "message"].astype(str)
    return int((~messages.str.contains("Gave up after attempt .*HTTP 429")).sum())
