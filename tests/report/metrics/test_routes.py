import pytest

from recordings import judged, request
from stagestorm.masking import Secrets
from stagestorm.record.rows import EventRow
from stagestorm.report.metrics.catalogue import Counter
from stagestorm.report.metrics.pairing import RouteCounter

EXPECTED = {"billing": [0]}
RIGHT, WRONG = ("billing", "billing", "right"), ("billing", "sales", "wrong")
FAILED_CHECK = request("wrong", kind="check:router.route", got='"sales"')
TABLE = [
    (request(), [("router", "billing")], RIGHT),
    (request(), [], RIGHT),
    (request("timeout"), [("router", "sales")], WRONG),
    (request("degraded"), [("router", "billing"), ("models", "small")], RIGHT),
    (request("degraded"), [("router", "billing"), ("router", "sales")], WRONG),
    (FAILED_CHECK, [("router", "sales")], WRONG),
    (FAILED_CHECK, [("router", "billing")], WRONG),
    (FAILED_CHECK, [], WRONG),
    (request("error"), [], None),
    (request(case=1), [("router", "sales")], ("(any)", "sales", "unchecked")),
]


class Bench:
    def __init__(self):
        self.now, self.counter = 0.0, Counter("routes", "")
        self.routes = RouteCounter(self.counter, EXPECTED, Secrets(), lambda: self.now)

    def wait(self, seconds):
        self.now += seconds
        self.routes.settle()

    @property
    def counts(self):
        return {key: count for key, count in self.counter.values.items() if count}


def decisions(choices, request=0):
    return [EventRow(0.0, "route.decided", stage, route, 0, request) for stage, route in choices]


@pytest.mark.parametrize("events_first", [True, False])
@pytest.mark.parametrize(("row", "choices", "key"), TABLE)
def test_a_request_counts_once_whichever_half_comes_first(row, choices, key, events_first):
    bench = Bench()
    steps = [lambda: bench.routes.ended([row]), lambda: bench.routes.decided(decisions(choices))]
    for step in reversed(steps) if events_first else steps:
        step()
        bench.wait(0.25)
    bench.wait(1)
    assert bench.counts == ({key: 1} if key else {})


def test_a_blocked_actor_may_tell_the_route_long_after_the_timeout():
    bench = Bench()
    bench.routes.ended([request("timeout")])
    bench.wait(60)
    bench.routes.decided(decisions([("router", "sales")]))
    assert bench.counts == {WRONG: 1}


def test_halves_that_never_pair_are_let_go(monkeypatch):
    monkeypatch.setattr("stagestorm.report.metrics.pairing._MAX_UNPAIRED", 10)
    bench = Bench()
    for number in range(100):
        bench.routes.ended([request("error")._replace(id=number)])
        bench.wait(1)
    for number in range(100):
        bench.routes.decided(decisions([("router", "billing")], number))
    assert 1 <= bench.counts[RIGHT] <= 10


def test_the_accuracy_is_the_verdicts(tmp_path):
    rows = [row._replace(id=number) for number, (row, _, _) in enumerate(TABLE)]
    events = [one for number, line in enumerate(TABLE) for one in decisions(line[1], number)]
    bench = Bench()
    bench.routes.decided(events)
    bench.routes.ended(rows)
    bench.routes.settle(final=True)
    summary = judged(tmp_path, rows, events=events, outline={"routes": EXPECTED})
    right, wrong = bench.counts[RIGHT], bench.counts[WRONG]
    assert summary.figures["route_accuracy"] == pytest.approx(right / (right + wrong))
