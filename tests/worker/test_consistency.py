"""The fixture sends each case alone twice, and then once more as the load."""

import itertools
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pandas as pd
import pytest

from setup_errors import keys_of
from stagestorm.errors import SetupError
from stagestorm.plan.plain_data import snapshot
from stagestorm.worker import baselines
from stagestorm.worker.consistency import differences

F = {"function": "app:f"}
RACE = """
class Answer:
    async def execute(self, ctx):
        self.asked = mine = ctx.snapshot.input_text
        await asyncio.sleep(0.01)
        return Out.ok(fixed=1, text=[self.asked], mine=mine)
shared = Pipeline().with_stage("answer", Answer(), Kind.WORK)
healthy = Pipeline().with_stage("answer", Answer, Kind.WORK)
"""


def changing(alone, later):
    return (
        f"calls = []\ndef f(x):\n calls.append(x)\n return {alone} if len(calls) < 3 else {later}"
    )


def test_a_race_is_wrong_and_its_healthy_twin_is_not(serve):
    served = serve(RACE, {"pipeline": "app:shared"}, list("abc"), together=True, consistent=True)
    assert served.outcomes == ["wrong", "wrong", "ok"]
    detail = served.replies[0].detail
    assert (detail.expected, detail.got) == ('answer.text.0 is as it was alone: "a"', '"c"')
    served = serve(RACE, {"pipeline": "app:healthy"}, list("abc"), together=True, consistent=True)
    assert [(r.outcome, r.checked) for r in served.replies] == [("ok", True)] * 3
    assert sorted(row.request for row in served.stages) == [0, 1, 2]


@pytest.mark.parametrize(
    ("own", "by_default", "outcome"),
    [
        ({"consistent": True}, False, "wrong"),
        ({"consistent": False}, True, "ok"),
        ({"expect": {"answer.text": {"consistent": True}}}, False, "wrong"),
        ({"expect": {"answer.mine": {"consistent": True}}}, False, "ok"),
        ({"expect": {"answer.absent": {"consistent": True}}}, False, "wrong"),
        ({"expect": {"answer.mine": {"consistent": True, "equals": "b"}}}, False, "wrong"),
        ({"expect": {"answer.text": {"consistent": False}}}, True, "ok"),
        ({"expect": {"answer.mine": {"consistent": False}}}, True, "wrong"),
    ],
)
def test_how_it_is_asked_for(serve, own, by_default, outcome):
    cases = [{"input": "a", **own}, "b"]
    served = serve(RACE, {"pipeline": "app:shared"}, cases, together=True, consistent=by_default)
    assert served.outcomes == [outcome, "ok"]


def test_an_answer_that_is_changed_later_is_remembered_as_it_was(serve):
    source = "seen = []\ndef f(x):\n seen.append(x)\n return seen"
    [reply] = serve(source, F, consistent=True).replies
    assert reply.outcome == "wrong"
    assert "It differs with no load too" in reply.detail.got
    assert "consistent: false" in reply.detail.got


def test_the_request_id_may_be_echoed(serve):
    source = "def f(x): return {x: [int(x[1:]), f'for {x}.']}"
    assert serve(source, F, ["q{request_id}"] * 2, consistent=True).outcomes == ["ok", "ok"]


def test_but_not_that_of_another_request(serve):
    served = serve(changing("x", "'q7'"), F, ["q{request_id}"], consistent=True)
    assert served.replies[0].detail.expected == '$ is as it was alone: "q0"'


def test_long_texts_are_shown_where_they_part(serve):
    source = changing("'x' * 9000 + 'old' + 'y' * 9000", "'x' * 9000 + 'new'")
    [reply] = serve(source, F, consistent=True).replies
    assert "xoldy" in reply.detail.expected
    assert "xnew" in reply.detail.got


def test_every_turn_is_compared(serve):
    source = "calls = []\ndef f(x):\n calls.append(x)\n return 'odd' if len(calls) == 5 else x"
    [reply] = serve(source, F, [{"turns": ["a", "b"]}], consistent=True).replies
    assert (reply.outcome, reply.detail.input) == ("wrong", 'turn 1 of 2: "a"')


@pytest.mark.parametrize(
    ("own", "result"),
    [
        ({"consistent": True}, ("degraded", False)),
        ({"expect": {"text": {"consistent": True}}}, ("wrong", True)),
        ({"expect": {"text": {"consistent": True}}, "expect_degraded": {}}, ("degraded", False)),
    ],
)
def test_a_fallback_may_differ_unless_a_path_is_named(serve, own, result):
    source = changing("{'text': 'new'}", "{'text': 'old', 'cache': 1}")
    [reply] = serve(source, {**F, "degraded_when": {"cache": 1}}, [{"input": "a", **own}]).replies
    assert (reply.outcome, reply.checked) == result


@pytest.mark.parametrize(
    ("blocks", "outcome"),
    [("True", "blocked"), ("len(calls) < 3", "wrong"), ("len(calls) > 2", "wrong")],
)
def test_a_guard_must_decide_as_it_did_alone(serve, blocks, outcome):
    source = f"""
    calls = []
    async def guard(ctx):
        calls.append(1)
        return Out.cancel(reason=str(len(calls))) if {blocks} else Out.ok()
    pipeline = Pipeline().with_stage("guard", guard, Kind.GUARD)
    """
    cases = [{"input": "a", "outcome": "any"}]
    assert serve(source, {"pipeline": "app:pipeline"}, cases, consistent=True).outcomes == [outcome]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def f(x): raise OSError('down')", '"hi" failed: OSError: down'),
        ("async def f(x): await asyncio.Event().wait()", "no answer within the timeout of 0.3s"),
        ("def f(x): return {'a': {'made_at': time.time_ns()}}", "a.made_at: {consistent: false}"),
        ("import uuid\ndef f(x): return f'ref {uuid.uuid4()}'", "looks like a time or an id"),
    ],
)
def test_a_case_with_no_baseline_stops_the_run(serve, source, said):
    with pytest.raises(SetupError, match=said) as refusal:
        serve(source, {**F, "timeout": "300ms"}, consistent=True)
    assert keys_of(refusal) == [("cases", 0)]


@pytest.mark.parametrize("limit", ["MAX_CASES", "MAX_BYTES", "MAX_S"])
def test_too_many_cases_are_refused_rather_than_left_unchecked(serve, monkeypatch, limit):
    monkeypatch.setattr(baselines, limit, 0)
    with pytest.raises(SetupError) as refusal:
        serve("async def f(x): return x", F, ["a"] * 30, consistent=True)
    assert keys_of(refusal) == [("cases",)]


class Plain:
    def __init__(self, value):
        self.value, self.owner, self.marker = value, self, object()


class Guarded:
    def __init__(self, value):
        self.status, self._value = "ok", value

    @property
    def value(self):
        return self._value


class Joined:
    def __init__(self, value):
        self.model, self._parts = "m", ["a", str(value)]

    @property
    def value(self):
        return "".join(self._parts)

    @property
    def parent(self):
        return Joined(0)

    @property
    def unready(self):
        raise RuntimeError


class Cites:
    orders = itertools.cycle([1, -1])

    def __init__(self, value):
        self.model, self._seen = "m", {"a", f"b{value}"}

    @property
    def sources(self):
        """In another order each time, as a set's list is from one process to the next."""
        return sorted(self._seen)[:: next(self.orders)]


class Ranks:
    def __init__(self, value):
        self.model, self._docs = "m", [{"id": "a"}, {"id": "b"}][:: 1 if value == 1 else -1]

    best = property(lambda self: [doc["id"] for doc in self._docs[:1]])


class Private:
    def __init__(self, value):
        self._value = value


@dataclass(slots=True)
class Slotted:
    value: int


@pytest.mark.parametrize(
    ("make", "path"),
    [
        *((kind, "value") for kind in (Plain, Guarded, Joined, Slotted)),
        (Private, "_value"),
        (Cites, "sources.1"),
        (Ranks, "best.0"),
        (lambda n: np.array([0.0] * 2000 + [n] + [np.nan] * 2000), "2000"),
        (lambda n: {"s": {n, "b", "a"}}, "s.2"),
        (lambda n: pd.Series([0.9], index=[f"route{n}"]), "0.0"),
        (lambda n: [0] * n, "1"),
        (lambda n: bytes([200 + n]), ""),
        (lambda n: PurePath(str(n)), ""),
        (lambda n: 1 if n == 1 else True, ""),
    ],
)
def test_values_are_compared_by_their_content(make, path):
    first, same, other = (snapshot(value) for value in [make(1), make(1), make(2)])
    assert list(differences(first, same, "", ())) == []
    assert [found.path for found in differences(first, other, "", ())] == [path]


@pytest.mark.parametrize(("later", "is_empty"), [("''", True), ("[]", True), ("0", False)])
@pytest.mark.parametrize("own", [{"consistent": True}, {"expect": "a"}])
def test_a_wrong_answer_says_whether_it_was_empty(serve, own, later, is_empty):
    source = changing("'a'", later) if "consistent" in own else f"def f(x): return {later}"
    [reply] = serve(source, F, [{"input": "a", **own}]).replies
    assert (reply.outcome, reply.detail.got_empty) == ("wrong", is_empty)
