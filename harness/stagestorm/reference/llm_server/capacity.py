"""How fast the simulated server is, and how many calls it takes at once."""

import asyncio
import math
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stagestorm.reference.llm_server.wire import ApiError

_SPREAD = 0.2
_MIN_RETRY_AFTER_S = 0.01


class Capacity:
    def __init__(self, latency_s: float, token_delay_s: float, concurrency: int, seed: int) -> None:
        self._latency_s = latency_s
        self._token_delay_s = token_delay_s
        self._concurrency = concurrency
        self._random = random.Random(seed)
        self._in_flight = 0

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold a slot, or raise a 429. The block starts when the first token is due."""
        if self._in_flight >= self._concurrency:
            raise self._refusal()
        self._in_flight += 1
        try:
            await asyncio.sleep(self._latency_s * self._random.uniform(1 - _SPREAD, 1 + _SPREAD))
            yield
        finally:
            self._in_flight -= 1

    async def generate(self, tokens: int) -> None:
        """Take as long as that many tokens do."""
        if self._token_delay_s and tokens > 0:
            await asyncio.sleep(tokens * self._token_delay_s)

    def _refusal(self) -> ApiError:
        wait_s = max(self._latency_s, _MIN_RETRY_AFTER_S)
        wait_ms = round(wait_s * 1000)
        return ApiError(
            429,
            f"Rate limit reached: {self._concurrency} requests at once. "
            f"Please try again in {wait_ms}ms.",
            type="requests",
            code="rate_limit_exceeded",
            headers={"Retry-After": str(math.ceil(wait_s)), "retry-after-ms": str(wait_ms)},
        )
