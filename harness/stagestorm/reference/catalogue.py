"""The pipeline of the `retry-storm` plans: one look-up in `queue_server`, with retries.

Once the queue there is longer than an attempt's timeout, every call is given up on before it is
served. Five attempts for each request then keep it that long, and a budget lets it drain.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.json_api import UnavailableError, open_session, post
from stagestorm.stages import RetryStage

_BUDGETS = {"hardened": 0.1, "fragile": None}


@asynccontextmanager
async def build(variant: str = "hardened") -> AsyncIterator[Pipeline]:
    """The pipeline, using the service at CATALOGUE_URL. Only `hardened` has a retry budget."""
    if variant not in _BUDGETS:
        raise ValueError(f"Unknown variant {variant!r}: use 'hardened' or 'fragile'.")
    url = f"{os.environ['CATALOGUE_URL'].rstrip('/')}/items"

    async with open_session() as session:

        async def look_up(ctx: StageContext) -> StageOutput:
            return StageOutput.ok(await post(session, url, {"item": ctx.snapshot.input_text}))

        retried = RetryStage(
            look_up,
            attempts=5,
            attempt_timeout_s=0.5,
            backoff_s=0.02,
            budget=_BUDGETS[variant],
            retry_on=UnavailableError,
        )
        yield Pipeline.from_stages(stage("stock", retried, "enrich"), name=f"catalogue-{variant}")
