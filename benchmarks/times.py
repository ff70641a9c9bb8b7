"""The measures of time: what is added to a latency, and how long a run takes to start."""

from collections.abc import Iterator
from statistics import median

from benchmarks import ours, targets, theirs
from benchmarks.bench import Bench
from benchmarks.results import Goal, Row

_RATE = 1000


def latency(bench: Bench) -> Iterator[Row]:
    run = bench.run(ours.code("function", "sleeper"), ours.Load(_RATE, bench.seconds(15))).whole()
    for name, share, within_ms in (("p50", 0.5, 2), ("p99", 0.99, 5)):
        parts = run.requests[["send_lag_ms", "queue_ms", "service_ms"]].quantile(share)
        bench.say(f"  {name}: " + ", ".join(f"{part} {ms:.2f}" for part, ms in parts.items()))
        reported_ms = run.summary["latency_ms"][name]
        yield Row(
            f"Reported {name.upper()} at {_RATE:,}/s",
            Goal("at most", within_ms, " ms"),
            abs(reported_ms - targets.SLEEP_MS),
            f"{reported_ms:.2f} ms",
            f"a sleep of {targets.SLEEP_MS} ms",
        )


def proxy(bench: Bench) -> Iterator[Row]:
    """The two ways take turns of a second in one run, so that both meet the same machine."""
    with theirs.http_server() as server:
        url = server.urls[0]
        more = {
            "dependencies": {"server": {"upstream": url, "env": "PROXIED_URL"}},
            "cases": [{"input": "{request_id}", "expect": {"text": targets.ANSWER}}],
        }
        target = ours.code("function", "by_turns", direct_url=url, per_turn=_RATE)
        load = ours.Load(_RATE, bench.seconds(12))
        run = bench.run(target, load, more=more, beside=[server.child]).whole()
    direct_ms, proxied_ms = run.requests.service_ms.groupby(run.requests.id // _RATE % 2).median()
    calls = run.summary["dependencies"]["server"]["calls"]
    bench.say(f"  the HTTP proxy recorded {calls:,} calls, behind {run.summary['proxy']}")
    yield Row(
        f"Added by the proxies at P50, {_RATE:,}/s",
        Goal("under", 1, " ms"),
        proxied_ms - direct_ms,
        f"{proxied_ms:.2f} ms",
        f"a direct call {direct_ms:.2f} ms",
    )


def start(bench: Bench) -> Iterator[Row]:
    note, rounds = bench.folder / "first-request", []
    target = ours.code("function", "note_the_time", path=str(note))
    for _ in range(1 if bench.quick else 3):
        note.unlink(missing_ok=True)
        run = bench.run(target, ours.Load(1000, 0.5)).whole()
        rounds.append((float(note.read_text()) - run.started_at, theirs.bare_ray()))
        bench.say("  {:.2f} s; bare Ray {:.2f} s".format(*rounds[-1]))
    ours_s, bare_s = map(median, zip(*rounds, strict=True))
    yield Row(
        "Command to first request",
        Goal("at most", 2, "x"),
        ours_s / bare_s,
        f"{ours_s:.2f} s",
        f"bare ray.init {bare_s:.2f} s",
    )
