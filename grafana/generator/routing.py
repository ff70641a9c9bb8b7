from board import board
from panels import chart, number
from promql import rate, ratio, total

_ROUTES = "routes_total"
_RIGHT, _WRONG, _CHECKED = 'result="right"', 'result="wrong"', 'result=~"right|wrong"'
_NONE = "No case expects a route"

BOARD = board(
    "routing",
    "Routing correctness",
    "Whether requests go where their cases expect, under load and under faults.",
    number(
        "Route accuracy",
        "Of the requests that expect a route and got one, the share that got the right one.",
        "below 100%.",
        ratio(total(_ROUTES, _RIGHT), total(_ROUTES, _CHECKED)),
        "percentunit",
        steps={None: "red", 1: "green"},
        width=8,
    ),
    number(
        "Misrouted",
        "Requests that got another route than their case expects.",
        "any at all.",
        # The wrong ones have no series until there is one, and none must not read as no data.
        f"{total(_ROUTES, _CHECKED)} - {total(_ROUTES, _RIGHT)}",
        steps={None: "green", 1: "red"},
        width=8,
    ),
    number(
        "Routes checked",
        "Requests that expect a route and got one.",
        "few or none: the accuracy then says little.",
        total(_ROUTES, _CHECKED),
        width=8,
    ),
    chart(
        "Accuracy by expected route",
        "The share routed rightly, for each route that cases expect.",
        "it dips when the load rises or a fault starts: the router has a race or a bad default.",
        {
            "{{expected}}": ratio(
                rate(_ROUTES, _RIGHT, by="expected"), rate(_ROUTES, _CHECKED, by="expected")
            )
        },
        "percentunit",
        empty=_NONE,
    ),
    chart(
        "Routes chosen",
        "Where requests go, whether or not their case expects a route.",
        "one route swallows the others' share during a fault.",
        {"{{chosen}}": rate(_ROUTES, by="chosen")},
        "reqps",
        stacked=True,
        empty="No route was seen",
    ),
    chart(
        "Misroutes over time",
        "Requests that went astray, as expected → chosen.",
        "any at all.",
        {"{{expected}} → {{chosen}}": rate(_ROUTES, _WRONG, by="expected, chosen")},
        "reqps",
        stacked=True,
        empty="No request was misrouted",
    ),
    number(
        "Expected against chosen",
        "The whole run's count for each pair of routes, as expected → chosen.",
        "a tile whose two routes differ.",
        f"sort_desc({total(_ROUTES, _CHECKED, by='expected, chosen')})",
        legend="{{expected}} → {{chosen}}",
        empty=_NONE,
        width=12,
    ),
    chart(
        "Wrong answers by check",
        "Which check the wrong answers failed first.",
        "any. With no misroutes beside them, the mistake is made after the router.",
        {"{{kind}}": rate("failures_total", 'outcome="wrong"', by="kind")},
        "reqps",
        stacked=True,
        empty="No answer was wrong",
        width=24,
    ),
)
