import asyncio
from datetime import date
from decimal import Decimal
from functools import partial
from uuid import UUID

import pytest
from pydantic import BaseModel
from stageflow import StageStatus
from stageflow.testing import create_test_stage_context

from stagestorm.stages import IdempotentBatchStage, RetryStage


class Work:
    """Fails for each item as often as it is told to."""

    def __init__(self, error=ConnectionError, **failures):
        self.error, self.failures = error, failures
        self.done, self.running, self.most_running = [], 0, 0

    async def __call__(self, item, key):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0)
        self.running -= 1
        if self.failures.get(key):
            self.failures[key] -= 1
            raise self.error
        self.done.append(key)
        return item.upper()


@pytest.fixture
def make(clock):
    return partial(
        IdempotentBatchStage,
        source=lambda ctx: ctx.snapshot.metadata["items"],
        key=lambda item: item[:1],
        retry=partial(RetryStage, sleep=clock.sleep, random=lambda: 0),
    )


def start(stage, items):
    return stage.execute(create_test_stage_context(metadata={"items": items}))


def run(stage, items):
    return asyncio.run(start(stage, items))


def test_a_retry_repeats_only_what_failed_however_little_is_remembered(make):
    work = Work(b=2)
    output = run(make(work, remember=1), list("abcd"))
    assert output.data == {"results": list("ABCD"), "processed": 4, "replayed": 0}
    assert work.done == list("acdb")


def test_an_unfinished_batch_fails_and_sending_it_again_finishes_it(make):
    stage = make(work := Work(b=3))
    first = run(stage, list("abc"))
    assert (first.status, first.data["code"]) == (StageStatus.FAIL, "batch_incomplete")
    errors = {"b": "ConnectionError"}
    assert first.data["detail"] == {"done": ["a", "c"], "left": ["b"], "errors": errors}
    assert run(stage, list("abc")).data == {"results": list("ABC"), "processed": 1, "replayed": 2}
    assert work.done == list("acb")


def test_an_error_that_is_not_worth_retrying_is_not_retried(make):
    work = Work(ValueError, a=5)
    assert run(make(work, retry_on=OSError), ["a"]).data["code"] == "batch_incomplete"
    assert work.failures == {"a": 4}


def test_the_next_pass_waits_as_long_as_it_was_asked_to(make, clock):
    busy = ConnectionError()
    busy.retry_after = 2
    assert run(make(Work(busy, a=1)), ["a"]).status is StageStatus.OK
    assert clock.waits == [2]


def test_runs_at_once_share_each_item_even_if_its_first_call_fails(make):
    stage = make(work := Work(b=1), concurrency=2)

    async def together():
        return await asyncio.gather(*(start(stage, list(s)) for s in ("abcb", "cba", "bd") * 5))

    results = ["".join(output.data["results"]) for output in asyncio.run(together())]
    assert results == ["ABCB", "CBA", "BD"] * 5
    assert sorted(work.done) == list("abcd")


def test_a_run_takes_over_the_item_of_one_that_was_cancelled(make):
    calls = []

    async def hangs_once(item, key):
        calls.append(key)
        return await asyncio.sleep(60 if len(calls) == 1 else 0, item)

    async def scenario(stage):
        first, waiting, second = (asyncio.create_task(start(stage, ["a"])) for _ in range(3))
        for task in (waiting, first):
            for _ in range(10):
                await asyncio.sleep(0)
            task.cancel()
        output = await second
        return output.data["results"], len(asyncio.all_tasks())

    assert asyncio.run(scenario(make(hangs_once))) == (["a"], 1)
    assert calls == ["a", "a"]


def test_a_key_that_comes_with_another_item_is_refused(make):
    stage = make(work := Work())
    assert run(stage, ["apple", "acorn"]).data["code"] == "key_conflict"
    assert work.done == []

    async def together():
        return await asyncio.gather(start(stage, ["apple"]), start(stage, ["acorn"]))

    apple, acorn = asyncio.run(together())
    assert (apple.data["results"], acorn.data["code"]) == (["APPLE"], "key_conflict")
    assert run(stage, ["berry", "acorn"]).data["code"] == "key_conflict"
    assert work.done == ["a"]


class Order(BaseModel):
    cents: int


@pytest.mark.parametrize(
    ("first", "same", "other"),
    [
        (Decimal("2.5"), Decimal("2.50"), Decimal("25")),
        (Order(cents=1), Order(cents=1), Order(cents=2)),
        (date(2024, 1, 1), date(2024, 1, 1), date(2024, 1, 2)),
        (UUID(int=1), UUID(int=1), UUID(int=2)),
    ],
)
def test_items_that_are_not_json_are_told_apart_too(make, first, same, other):
    stage = make(lambda item, key: asyncio.sleep(0, "paid"), key=lambda item: "one key")
    assert [run(stage, [{"of": one}]).data["replayed"] for one in (first, same)] == [0, 1]
    assert run(stage, [{"of": other}]).data["code"] == "key_conflict"


def test_concurrency_and_memory_are_bounded(make):
    stage = make(work := Work(), concurrency=3, remember=2)
    run(stage, list("abcdefg"))
    assert work.most_running == 3
    assert run(stage, list("afg")).data["replayed"] == 2


def test_empty_and_bad_batches(make):
    stage = make(Work())
    assert run(stage, []).data == {"results": [], "processed": 0, "replayed": 0}
    assert run(stage, "abc").data["code"] == run(stage, [""]).data["code"] == "bad_input"
    with pytest.raises(ValueError, match="concurrency"):
        make(Work(), concurrency=0)
