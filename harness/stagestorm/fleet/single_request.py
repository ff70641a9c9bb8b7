"""Sends an actor one request before the load, as a Locust worker would send it."""

import asyncio
import time
from contextlib import closing, suppress

from stagestorm.outcomes import Outcome
from stagestorm.processes.wire import REPLY_GRACE_S, Reply, Request, frame, messages
from stagestorm.record.outbound import ProbeResult
from stagestorm.record.rows import TIMED_OUT

# A `{request_id}` that no request of the load will have, and that fits 32 bits.
_FIRST_ID = 1_753_900_000


async def send_probe(address: str, number: int, case: int, timeout_s: float) -> ProbeResult:
    sent_at, outcome, detail = time.monotonic(), Outcome.LOST, None
    try:
        async with asyncio.timeout(timeout_s + REPLY_GRACE_S):
            with suppress(ConnectionError):
                reader, writer = await asyncio.open_unix_connection(address)
                with closing(writer):
                    writer.write(
                        frame([Request(_FIRST_ID + number, case, sent_at, recorded=False)])
                    )
                    if reply := await anext(messages(reader, Reply), None):
                        outcome, detail = reply.outcome, reply.detail
    except TimeoutError:
        outcome, detail = Outcome.TIMEOUT, TIMED_OUT
    return ProbeResult(case, outcome, round((time.monotonic() - sent_at) * 1000, 3), detail)
