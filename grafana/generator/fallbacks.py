from board import board
from panels import chart, number, timeline
from promql import FAILED, gauge, rate, ratio, total

_REQUESTS, _DEGRADED = "requests_total", 'outcome="degraded"'
_NO_BREAKER = "No breaker has changed state"

BOARD = board(
    "fallbacks",
    "Fallback behaviour",
    "Whether fallbacks and breakers take over during a fault, and hand back after it.",
    number(
        "Degraded",
        "The share of requests that a fallback answered acceptably.",
        "much more than the share of the run that was under a fault.",
        ratio(total(_REQUESTS, _DEGRADED), total(_REQUESTS)),
        "percentunit",
        width=8,
    ),
    number(
        "Fallbacks used",
        "Times that a fallback answered for a stage, rightly or not.",
        "none, though a fault took a dependency away.",
        total("fallbacks_total"),
        empty="0",
        width=8,
    ),
    number(
        "Breaker openings",
        "Times that a breaker opened, in any actor.",
        "none during a long outage, or many with no fault.",
        total("breaker_changes_total", 'state="open"'),
        empty="0",
        width=8,
    ),
    timeline(
        "Breaker states",
        "Each actor's own copy of each breaker. A breaker shows from its first change.",
        "closed all through an outage, open long after it, or actors that disagree for long.",
        {"{{breaker}} {{actor}}": gauge("breaker_state", by="breaker, actor")},
        {0: ("closed", "green"), 1: ("half open", "yellow"), 2: ("open", "red")},
        empty=_NO_BREAKER,
    ),
    chart(
        "Fallbacks by tier",
        "Which tier answers for which stage.",
        "the last tier takes the load, or any tier goes on after the fault.",
        {"{{stage}}: {{tier}}": rate("fallbacks_total", by="stage, tier")},
        "ops",
        stacked=True,
        empty="No fallback was used",
    ),
    chart(
        "Covered or not",
        "The share of requests that a fallback covered, that failed openly, and that got a wrong "
        "answer.",
        "a fault brings errors or wrong answers instead of degraded ones.",
        {
            name: ratio(rate(_REQUESTS, where), rate(_REQUESTS))
            for name, where in [
                ("degraded", _DEGRADED),
                ("error", FAILED),
                ("wrong", 'outcome="wrong"'),
            ]
        },
        "percentunit",
        stacked=True,
    ),
    chart(
        "Breaker changes",
        "Changes of state in all actors, also those too brief for the timeline.",
        "opening and closing again and again: the breaker flaps.",
        {"{{breaker}} → {{state}}": rate("breaker_changes_total", by="breaker, state")},
        "ops",
        empty=_NO_BREAKER,
    ),
    chart(
        "Stages that did not end well",
        "Runs of a stage that failed, were cut off, or were kept from running.",
        "`bypassed`: an interceptor such as Stageflow's breaker skipped the stage, and the "
        "pipeline went on without it.",
        {
            "{{stage}}: {{status}}": rate(
                "stage_runs_total", 'status!~"ok|skip|cancel"', by="stage, status"
            )
        },
        "ops",
        empty="No stage has failed",
    ),
)
