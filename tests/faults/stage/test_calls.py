from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pydantic
import pytest

from stagestorm.faults.stage.emptying import emptied
from stagestorm.outcomes import Outcome

FUNCTION = {"function": "app:answer"}
APP = """
import functools, inspect

def twice(function):
    @functools.wraps(function)
    def retried(*args):
        with contextlib.suppress(ConnectionError):
            return function(*args)
        return function(*args)
    return retried

def plain(text="x", *, end="!"): return text + end
async def waited(): return "x"
def chunks(): yield "x"
async def stream(): yield "x"
@twice
def decorated(): return "x"

@contextlib.asynccontextmanager
async def forgiving():
    with contextlib.suppress(KeyError):
        yield "x"

class Base:
    def method(self): return "x"
    @staticmethod
    def static(): return "x"
    @classmethod
    def of_class(cls): return "x"

class Store(Base):
    async def __call__(self): return super().method()

async def entered():
    async with forgiving() as text:
        raise KeyError
    return text

store = Store()
WAYS = {
    "plain": plain, "waited": waited, "chunks": chunks, "stream": stream, "decorated": decorated,
    "method": store.method, "other": Store().method, "base": Base().method, "store": store,
    "static": Store.static, "of_class": Store.of_class, "of_base": Base.of_class,
    "entered": entered,
}

async def answer(way):
    assert inspect.iscoroutinefunction(waited) and inspect.isasyncgenfunction(stream)
    assert list(inspect.signature(plain).parameters) == ["text", "end"]
    return WAYS[way]()

def threaded(way): return plain()
def check(input, output): return plain() == "x!"
"""
AIMS = {
    "plain": {"plain"},
    "waited": {"waited"},
    "chunks": {"chunks"},
    "stream": {"stream"},
    "decorated": {"decorated"},
    "forgiving": {"entered"},
    "store": {"store"},
    "store.method": {"method", "store"},
    "Store.method": {"method", "other", "store"},
    "Base.method": {"method", "other", "base", "store"},
    "Store.static": {"static"},
    "Store.of_class": {"of_class"},
    "Base.of_class": {"of_class", "of_base"},
}
WAYS = sorted(set().union(*AIMS.values()))
CASES = [{"input": way, "expect": {"$": {"contains": "x"}}} for way in WAYS]


def fault(kind, aim, **keys):
    times = {"start": "0s", "duration": "30s"}
    return {"name": aim, "type": f"stage_{kind}", "call": f"app:{aim}", **times, **keys}


@pytest.mark.parametrize("aim", AIMS)
def test_it_meets_what_is_named_however_that_was_captured(serve, aim):
    served = serve(APP, FUNCTION, CASES, faults=[fault("error", aim)], together=True)
    failed = {way: kind for way, kind in zip(WAYS, served.kinds, strict=True) if kind}
    assert failed == dict.fromkeys(AIMS[aim], "ConnectionError")


def test_every_kind_of_function_still_works_after_a_delay(serve):
    faults = [fault("delay", aim, delay="1ms") for aim in AIMS]
    served = serve(APP, FUNCTION, CASES, faults=faults, together=True)
    assert set(served.outcomes) == {Outcome.OK}
    assert served.hits.keys() == AIMS.keys()


@pytest.mark.parametrize("aim", ["plain", "waited", "chunks", "stream"])
def test_every_kind_of_function_can_be_emptied(serve, aim):
    served = serve(APP, FUNCTION, [CASES[WAYS.index(aim)]], faults=[fault("empty", aim)])
    assert served.outcomes == [Outcome.WRONG]


def test_it_lands_beneath_a_decorator_and_is_taken_out_again(serve):
    served = serve(APP, FUNCTION, ["decorated"], faults=[fault("error", "decorated")])
    assert served.hits == {"decorated": 2}
    assert served.app.decorated.__wrapped__.__code__.co_filename.endswith("app.py")


def test_the_check_is_spared(serve):
    served = serve(APP, FUNCTION, ["waited"], faults=[fault("empty", "plain")], check="app:check")
    assert (served.outcomes, served.hits) == ([Outcome.OK], {})


@pytest.mark.parametrize("function", ["app:answer", "app:threaded"])
def test_a_blocking_hang_ends_with_the_fault_even_on_the_event_loop(serve, function):
    faults = [fault("hang", "plain", duration="300ms")]
    served = serve(APP, {"function": function}, ["plain"], faults=faults)
    (reply,) = served.replies
    assert reply.outcome is Outcome.OK
    assert reply.ended_at - reply.started_at > 0.1


def test_emptying_keeps_records_and_leaves_the_original():
    @dataclass(frozen=True, slots=True)
    class Hit:
        text: str

    class Pair(NamedTuple):
        hit: Hit
        score: float

    class Reply(pydantic.BaseModel, frozen=True):
        words: list[str]

    reply = Reply(words=["a"])
    value = {"pair": Pair(Hit("a"), 0.5), "reply": reply, "odd": object(), "row": np.ones(3)}
    value["self"] = value
    blank = emptied(value)
    assert blank.pop("row").size == 0
    assert blank == {"pair": Pair(Hit(""), 0), "reply": Reply(words=[]), "odd": None, "self": None}
    assert reply.words == ["a"]
