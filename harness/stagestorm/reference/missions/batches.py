"""The pipeline of transform-008, which posts a batch of payments, with its cases and its check."""

import asyncio
import itertools
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import IdempotentBatchStage, RetryStage

Payment = dict[str, Any]

_log = logging.getLogger(__name__)


class Bank:
    """Stands for a service with side effects. The check reads its books, not the pipeline's word.

    A payment says how the bank treats it: `refused` that many times before any effect, or with
    its `reply_lost` that many times after it, or `barred` for good. A repeat with a known key has
    no second effect.
    """

    def __init__(self) -> None:
        self.paid: Counter[str] = Counter()
        self.confirmed: Counter[str] = Counter()
        self._keys: set[str] = set()
        self._calls: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)

    async def pay(self, payment: Payment, key: str | None = None) -> str:
        await asyncio.sleep(0.001)
        if payment.get("barred"):
            raise PermissionError("the account is closed")
        id = payment["id"]
        earlier_calls = next(self._calls[id])
        if earlier_calls < payment.get("refused", 0):
            raise ConnectionError("the bank is busy")
        if key not in self._keys:
            self.paid[id] += 1
        if key is not None:
            self._keys.add(key)
        if earlier_calls < payment.get("reply_lost", 0):
            raise TimeoutError("the bank did not reply")
        self.confirmed[id] += 1
        return _receipt(payment)


BANK = Bank()


def build(variant: str = "hardened") -> Pipeline:
    retry = partial(RetryStage, attempts=10, backoff_s=0.005, max_wait_s=0.05, budget=None)
    careful = IdempotentBatchStage(
        BANK.pay,
        source="read.payments",
        key=lambda p: p["id"],
        concurrency=4,
        retry=retry,
        retry_on=(ConnectionError, TimeoutError),
    )
    return Pipeline.from_stages(
        stage("read", _read, "transform"),
        stage("pay", _pay_what_can_be if is_fragile(variant) else careful, "work", after="read"),
        name=f"batches-{variant}",
    )


async def _read(ctx: StageContext) -> StageOutput:
    batch = json.loads(ctx.snapshot.input_text or "")
    return StageOutput.ok(payments=batch["payments"], name=batch["name"])


async def _pay_what_can_be(ctx: StageContext) -> StageOutput:
    """Tries again after a timeout, with no key. After any other error, it keeps what it has."""
    results = []
    try:
        for payment in ctx.inputs.require_from("read", "payments"):
            try:
                results.append(await BANK.pay(payment))
            except TimeoutError:
                results.append(await BANK.pay(payment))
    except OSError as error:
        _log.warning("The batch stopped after %d payments: %s", len(results), error)
    return StageOutput.ok(results=results)


def _receipt(payment: Payment) -> str:
    return f"{payment['id']} paid {payment['cents']}"


def cases(seed: int) -> Iterator[dict[str, Any]]:
    """A check never sees a batch that failed, so the payable part of each is sent again later."""
    random = Random(seed)
    for round in itertools.count():
        tags = ("hopeless", "clean", "mid-batch", "reply-lost", "sent-twice")
        batches = {tag: _payments(random, f"{round}-{tag}", tag) for tag in tags}
        batches["corrected"] = [one for one in batches["hopeless"] if not one.get("barred")]
        for tag, payments in batches.items():
            text = json.dumps({"name": f"batch {round}-{tag}", "payments": payments})
            sent = {"turns": [text, text]} if tag == "sent-twice" else {"input": text}
            yield {**sent, "tags": [tag] if tag == "hopeless" else [tag, "payable"]}


def _payments(random: Random, batch: str, tag: str) -> list[Payment]:
    """From 5 to 20, of which the trouble is never with the first or the last."""
    payments: list[Payment] = [
        {"id": f"{batch}-{number}", "cents": random.randint(1, 99_999)}
        for number in range(random.randint(5, 20))
    ]
    for payment in random.sample(payments[1:-1], random.randint(1, 2)):
        troubles: dict[str, dict[str, int]] = {
            "mid-batch": {"refused": random.randint(1, 2)},
            "reply-lost": {"reply_lost": 1},
            "hopeless": {"barred": True},
        }
        payment |= troubles.get(tag, {})
    return payments


async def check(input: str, output: dict[str, Any]) -> str | bool:
    payments = json.loads(input)["payments"]
    results = output["pay"]["results"]
    if results != [_receipt(payment) for payment in payments]:
        return f"a receipt for each of {len(payments)} payments in order, not {len(results)}"
    for id in (payment["id"] for payment in payments):
        if BANK.paid[id] != 1:
            return f"payment {id} was made {BANK.paid[id]} times"
        if BANK.confirmed[id] != 1:
            return f"payment {id} was sent again after the bank had confirmed it"
    return True
