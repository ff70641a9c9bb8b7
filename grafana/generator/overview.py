from board import board
from panels import chart, number, spread, timeline
from promql import (
    ANSWERED,
    FAILED,
    GOOD,
    faults_felt,
    gauge,
    percentile,
    rate,
    ratio,
    run_percentile,
    total,
)

_LATENCY = "request_duration_seconds"

BOARD = board(
    "overview",
    "Overview",
    "What broke, when, and which fault was active.",
    number(
        "Requests",
        "Requests that have ended, in any outcome.",
        "fewer than the plan schedules, once the run is over.",
        total("requests_total"),
    ),
    number(
        "Wrong answers",
        "Answers that looked fine to the caller and failed a check.",
        "any at all.",
        total("requests_total", 'outcome="wrong"'),
        steps={None: "green", 1: "red"},
    ),
    number(
        "Error rate",
        "The share of requests that ended in an error, timed out or were lost.",
        "1% or more, unless a fault was meant to cause it.",
        ratio(total("requests_total", FAILED), total("requests_total")),
        "percentunit",
        steps={None: "green", 0.01: "red"},
    ),
    *(
        number(
            f"P{percent}",
            "Over the whole run, from when a request was due until its answer or timeout.",
            "close to the plan's timeout.",
            run_percentile(percent, _LATENCY),
            "s",
        )
        for percent in (50, 95, 99)
    ),
    timeline(
        "Phases and faults",
        "Which phase the load is in, and which faults are injected.",
        "a fault of the plan that never shows: it was called off, or could not be injected.",
        {
            "{{phase}}": gauge("phase_active", by="phase"),
            "⚡ {{fault}}": f"2 * {faults_felt()} or {gauge('fault_active', by='fault')}",
        },
        {0: ("off", "transparent"), 1: ("phase", "blue"), 2: ("fault", "red")},
    ),
    chart(
        "Offered and achieved load",
        "The rate that the schedule asks for, the rate of answers, and the rate of good ones. "
        "A closed loop has no offered rate.",
        "achieved falls below offered, or goodput below achieved.",
        {
            "offered": gauge("offered_requests_per_second"),
            "achieved": rate("requests_total", ANSWERED),
            "goodput": rate("requests_total", GOOD),
        },
        "reqps",
    ),
    chart(
        "Outcomes",
        "How requests end, by when they ended.",
        "any wrong, or errors and timeouts that outlast their fault.",
        {"{{outcome}}": rate("requests_total", by="outcome")},
        "reqps",
        stacked=True,
    ),
    chart(
        "Latency",
        "From when a request was due until its end. Fast errors are left out.",
        "it climbs at a steady load, or stays up after a fault.",
        {f"P{percent}": percentile(percent, _LATENCY) for percent in (50, 95, 99)},
        "s",
    ),
    spread(
        "Latency spread",
        "How many requests took how long.",
        "a second band far above the first, or a line at the timeout.",
        rate(f"{_LATENCY}_bucket", by="le"),
    ),
    chart(
        "P95 by stage",
        "How long each stage runs. Runs that fail fast, or that a sibling's failure cuts short, "
        "are left out.",
        "one stage climbs while the others stay flat: it is the bottleneck.",
        {"{{stage}}": percentile(95, "stage_duration_seconds", by="stage")},
        "s",
        empty="The target has no stages",
    ),
    chart(
        "Failures by kind",
        "Why requests failed: an exception's class, a check, or a named cause.",
        "a kind that the active fault does not explain.",
        {"{{outcome}}: {{kind}}": rate("failures_total", by="outcome, kind")},
        "reqps",
        stacked=True,
        empty="No request has failed",
    ),
    chart(
        "Load multiplier",
        "The offered rate as a multiple of the plan's `load.base`.",
        "trouble on this board starts below the multiple that you must survive.",
        {"load": gauge("load_multiplier")},
        "suffix:×",
        empty="The plan has no load.base",
        width=8,
    ),
    chart(
        "In flight",
        "Requests sent and not yet ended.",
        "it grows at a steady load: a queue is building.",
        {"in flight": gauge("requests_in_flight")},
        "short",
        width=8,
    ),
    chart(
        "Generator lag",
        "How late the harness sends requests. This delay is not the target's.",
        "a large part of the latency: the machine is short of CPU, and the run may be "
        "inconclusive.",
        {f"P{percent}": percentile(percent, "send_lag_seconds") for percent in (50, 99)},
        "s",
        width=8,
    ),
)
