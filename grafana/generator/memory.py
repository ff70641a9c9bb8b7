from board import board
from panels import chart, number
from promql import gauge, highest, rate, ratio, series, total

_ACTOR = 'role="actor"'
_PEAK = highest("memory_peak_bytes", _ACTOR)
_EXITS = series("actor_exits_total")

BOARD = board(
    "memory",
    "Memory pressure",
    "The memory, CPU and event loops of the actors, and of the processes around them.",
    number(
        "Peak memory",
        "The most that any one actor held.",
        "more than a replica has in production.",
        _PEAK,
        "bytes",
        width=6,
    ),
    number(
        "Peak against the limit",
        "That peak as a share of `target.memory_limit`.",
        "90% or more. Past 100% the actor is ended.",
        ratio(_PEAK, highest("memory_limit_bytes")),
        "percentunit",
        steps={None: "green", 0.9: "red"},
        empty="No limit",
        width=6,
    ),
    number(
        "Actors that died",
        "Actors that passed the memory limit or ended by themselves. Those that a fault killed "
        "are left out.",
        "any at all.",
        total("actor_exits_total", 'cause!="killed"'),
        steps={None: "green", 1: "red"},
        width=6,
    ),
    number(
        "Longest event-loop lag",
        "The latest that any actor's event loop ran a timer.",
        "100 ms or more: every request in that actor waited as long.",
        highest("event_loop_lag_seconds"),
        "s",
        steps={None: "green", 0.1: "orange", 0.5: "red"},
        width=6,
    ),
    chart(
        "Memory by actor",
        "Resident memory, and the plan's limit if it has one.",
        "it climbs at a steady load, or does not level off after a burst: a leak.",
        {
            "{{process}}": gauge("memory_bytes", _ACTOR, by="process"),
            "limit": gauge("memory_limit_bytes"),
        },
        "bytes",
        width=24,
    ),
    chart(
        "Memory growth",
        "The slope of each actor's memory.",
        "it stays above zero while the load and the requests in flight are flat.",
        {
            "{{process}}": "max by (process) "
            f"(deriv({series('memory_bytes', _ACTOR)}[$__rate_interval]))"
        },
        "binBps",
        signed=True,
    ),
    chart(
        "In flight",
        "Requests sent and not yet ended. Each holds memory.",
        "it grows along with memory: the cause is a queue with no bound, and not a leak.",
        {"in flight": gauge("requests_in_flight")},
        "short",
    ),
    chart(
        "CPU by actor",
        "100% is one core.",
        "flat at 100%: the event loop is full, and more load only queues.",
        {"{{process}}": rate("cpu_seconds_total", _ACTOR, by="process")},
        "percentunit",
    ),
    chart(
        "Event-loop lag by actor",
        "How late each actor's event loop runs a timer, at worst in the last second.",
        "spikes with CPU to spare: something makes a blocking call.",
        {"{{actor}}": gauge("event_loop_lag_seconds", by="actor")},
        "s",
    ),
    chart(
        "Actor exits",
        "How many times each actor has ended so far, by cause.",
        "any step of `out_of_memory` or `died`.",
        {"{{actor}}: {{cause}}": f"sum by (actor, cause) ({_EXITS}) > 0"},
        "short",
        empty="No actor has ended",
        width=8,
    ),
    chart(
        "Memory of other processes",
        "Services, proxies, Locust workers and the coordinator.",
        "a service climbs without end.",
        {"{{process}}": gauge("memory_bytes", 'role!="actor"', by="process")},
        "bytes",
        width=8,
    ),
    chart(
        "CPU of other processes",
        "100% is one core.",
        "a Locust worker or a proxy near 100%: the harness is the limit, and not the target.",
        {"{{process}}": rate("cpu_seconds_total", 'role!="actor"', by="process")},
        "percentunit",
        width=8,
    ),
)
