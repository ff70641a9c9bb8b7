"""The measures of sustained rate, and of CPU for each request."""

from collections.abc import Iterator

from benchmarks import theirs
from benchmarks.bench import COMMON_RATE, FUNCTION, PIPELINE, Bench
from benchmarks.ours import Load
from benchmarks.processes import CORES, NotMeasured
from benchmarks.results import Goal, Row


def pipeline(bench: Bench) -> Iterator[Row]:
    what, goal = "Sustained rate, 6-stage pipeline", Goal("at least", 75, "%")
    bare, *_ = [
        bench.noted(f"Bare Stageflow, {at_once} at once on each core", work)
        for at_once, work in theirs.bare_stageflow(bench.seconds(8)).items()
    ]
    # A closed loop, as a busy process spends far less on a request than one that wakes for each.
    probe = bench.costs(bench.run(PIPELINE, Load(0, bench.seconds(5), users=16 * CORES)).whole())
    rate = bench.sustained(PIPELINE, probe, bare.per_s * goal.value / 100)
    ours = f"{rate:,}/s"
    yield Row(what, goal, rate / bare.per_s * 100, ours, f"bare Stageflow {bare.per_s:,.0f}/s")
    for name, replicas, direct in (
        ("Ray Serve", sorted({1, CORES, 2 * CORES}), False),
        ("Ray Serve, throughput mode", [CORES], True),
    ):
        goal, counts = Goal("at least", 5, "x"), replicas[:1] if bench.quick else replicas
        try:
            tried = theirs.ray_serve(bench.serve_python, counts, bench.seconds(4), direct=direct)
        except NotMeasured as why:
            bench.say(f"{name}: {why}")
            yield Row(what, goal, None, ours, name)
            continue
        for count, work in tried.items():
            bench.noted(f"Locust into {name}, replicas {count}", work)
        best = max(work.per_s for work in tried.values())
        yield Row(what, goal, rate / best, ours, f"{name} {best:,.0f}/s")


def function(bench: Bench) -> Iterator[Row]:
    work = bench.costs(bench.run(FUNCTION, Load(COMMON_RATE, bench.seconds(10))).whole())
    ours, peer = work.cpu_us(), bench.fast_http_user.cpu_us()
    yield Row(
        f"CPU a request, function at {COMMON_RATE:,}/s",
        Goal("at most", 0.6, "x"),
        ours / peer,
        f"{ours:.0f} µs",
        f"FastHttpUser {peer:.0f} µs",
    )
    goal = Goal("at least", 10_000, "/s")
    rate = bench.sustained(FUNCTION, work, goal.value)
    yield Row("Sustained rate, function", goal, rate, f"{rate:,}/s")


def http(bench: Bench) -> Iterator[Row]:
    what, peer = f"CPU a request, http at {COMMON_RATE:,}/s", bench.fast_http_user.cpu_us()
    with theirs.http_server() as server:
        target = {"http": {"url": f"{server.urls[0]}/", "body": {"question": "{input}"}}}
        run = bench.run(target, Load(COMMON_RATE, bench.seconds(10)), beside=[server.child])
        ours = bench.costs(run.whole()).cpu_us()
        shown = f"{ours:.0f} µs"
        yield Row(
            what, Goal("at most", 1.5, "x"), ours / peer, shown, f"FastHttpUser {peer:.0f} µs"
        )
        try:
            work = bench.noted("Vegeta", theirs.vegeta(server, bench.seconds(4), COMMON_RATE))
        except NotMeasured as why:
            bench.say(f"Vegeta: {why}")
            yield Row(what, None, None, shown, "Vegeta")
        else:
            yield Row(what, None, ours / work.cpu_us(), shown, f"Vegeta {work.cpu_us():.0f} µs")
