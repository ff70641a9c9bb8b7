"""Fallbacks, routes, breakers and memory."""

import pytest

from recordings import fault, judged, request
from stagestorm.judge.expectations import Expectation
from stagestorm.judge.grammar import parse_clause
from stagestorm.record.rows import EventRow, ResourceRow

TWO_ACTORS = [request(), request()._replace(actor=1)] * 50
BREAKER_BOUNDS = [
    "breaker_open_time < 1s during outage",
    "breaker_close_time(stage=search) < 1s after outage",
]


def seen(summary):
    return [(j.verdict, j.observed) for j in summary.expectations if not j.implied]


def test_a_fallback_counts_even_if_its_answer_was_wrong(tmp_path):
    rows = [request("wrong"), request("degraded"), request("unsent"), *[request()] * 97]
    events = [EventRow(0, "fallback.used", request=0)] * 2
    expect = ["fallback_rate < 2%", "fallback_rate < 3%", "fallback_rate < 5%"]
    summary = judged(tmp_path, rows, expect, events=events)
    assert seen(summary) == [("fail", 0.02), ("inconclusive", 0.02), ("pass", 0.02)]


def test_routes_come_from_events_or_else_from_the_check(tmp_path):
    rows = [
        *(request("error"), request("error"), request("wrong", kind="check:router.route")),
        *(request("wrong", kind="check:answer.text"), request("error"), request(case=1)),
        *[request()] * 97,
    ]
    routed = {0: "billing", 1: "returns", 5: "returns"}
    events = [EventRow(0, "route.decided", "router", to, 0, id) for id, to in routed.items()]
    expect = ["route_accuracy > 90%", "route_accuracy > 97.5%", "route_accuracy > 99%"]
    summary = judged(tmp_path, rows, expect, events=events, outline={"routes": {"billing": [0]}})
    assert seen(summary) == [("pass", 0.98), ("inconclusive", 0.98), ("fail", 0.98)]


def test_a_route_that_was_masked_is_no_misroute(tmp_path):
    events = [EventRow(0, "route.decided", "router", "***", 0, id) for id in range(100)]
    rows = [request("wrong", kind="check:router.route"), *[request()] * 99]
    outline = {"routes": {"asst_9abCd3Xy71kqLm20": [0]}}
    summary = judged(tmp_path, rows, ["route_accuracy > 90%"], events=events, outline=outline)
    assert seen(summary) == [("pass", 0.99)]


def changes(actor, **times_s):
    return [
        EventRow(at_s, "breaker.changed", "search.primary", state, actor)
        for state, at_s in times_s.items()
    ]


@pytest.mark.parametrize(
    ("second_actor", "expected"),
    [
        (changes(1, open=4.5, half_open=6.2, closed=6.75), [("pass", 0.5), ("pass", 0.75)]),
        (changes(1, open=5.5, half_open=6.2), [("fail", 1.5), ("fail", 4)]),
        ([], [("fail", 2), ("pass", 0.25)]),
        (changes(1, open=1, closed=6.5), [("inconclusive", None), ("pass", 0.5)]),
        (
            [*changes(1, open=4.5), EventRow(5, "actor.killed", "actor-1", actor=1)],
            [("pass", 0.5), ("inconclusive", None)],
        ),
    ],
)
def test_the_slowest_actors_breaker_counts(tmp_path, second_actor, expected):
    events = [*changes(0, open=4.25, closed=6.25), *second_actor]
    faults = [fault("outage", 4, 2)]
    summary = judged(tmp_path, TWO_ACTORS, BREAKER_BOUNDS, faults=faults, events=events)
    assert seen(summary) == expected


def test_what_was_never_seen_does_not_pass(tmp_path):
    expect = [*BREAKER_BOUNDS, "route_accuracy > 50%", "memory_growth < 1MB", "amplification < 9"]
    summary = judged(tmp_path, TWO_ACTORS, expect, faults=[fault("outage", 4, 2)])
    assert seen(summary) == [("inconclusive", None)] * 5


def test_a_breakers_time_needs_its_window():
    with pytest.raises(ValueError, match="breaker_close_time < 2s after FAULT"):
        Expectation.of(parse_clause("breaker_close_time < 1s during outage"))


def test_replacing_an_actor_does_not_hide_its_growth(tmp_path):
    sizes = {0: 100, 4: 400, 7: 100, 9: 150}
    samples = [ResourceRow(at_s, "actor-0", "actor", mb * 10**6, 0) for at_s, mb in sizes.items()]
    events = [EventRow(4.1, "actor.out_of_memory", "actor-0", actor=0)]
    summary = judged(
        tmp_path, TWO_ACTORS, ["memory_growth < 99MB"], resources=samples, events=events
    )
    assert seen(summary) == [("fail", 350e6)]
    assert [finding.kind for finding in summary.findings] == ["out_of_memory"]
