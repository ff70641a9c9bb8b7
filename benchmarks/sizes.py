"""The measures of size: many requests in flight, a long run, and a large report."""

import re
from collections.abc import Iterator

import numpy as np

from benchmarks import ours
from benchmarks.bench import PIPELINE, Bench
from benchmarks.processes import Usage, module, started
from benchmarks.results import Goal, Row

_IN_FLIGHT = 20_000
# Both the soft and the hard limit, so that no process can raise its own.
_FEW_FILES = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]


def in_flight(bench: Bench) -> Iterator[Row]:
    """All are sent before the first has slept its time."""
    requests, for_s, sleep_s = (1000, 1, 1.5) if bench.quick else (_IN_FLIGHT, 5, 8)
    for kind, name, path in (
        ("function", "sleeper", "text"),
        ("pipeline", "sleeping_stage", "stage1.text"),
    ):
        target = {**ours.code(kind, name, sleep_s=sleep_s), "timeout": "30s"}
        load = ours.Load(requests // for_s, for_s)
        run = bench.run(target, load, path=path, prefix=_FEW_FILES).whole()
        ended_s = np.sort(run.requests.due_s + run.requests.latency_ms / 1000)
        began_s = np.sort(
            run.requests.due_s + (run.requests.latency_ms - run.requests.service_ms) / 1000
        )
        most = int(max(np.arange(1, len(began_s) + 1) - np.searchsorted(ended_s, began_s, "right")))
        what = f"In flight with 1,024 files, {kind}"
        yield Row(what, Goal("at least", _IN_FLIGHT, ""), most, f"{most:,}, all ok")


def memory(bench: Bench) -> Iterator[Row]:
    short_s = 0.5 if bench.quick else 6
    short, long = (
        bench.run(PIPELINE, ours.Load(600, for_s), weigh=True).whole()
        for for_s in (short_s, 10 * short_s)
    )
    bench.costs(long)
    short_mb, long_mb = short.peak_bytes / 1e6, long.peak_bytes / 1e6
    yield Row(
        "Peak memory at ten times the length",
        Goal("at most", 1.2, "x"),
        long_mb / short_mb,
        f"{long_mb:,.0f} MB in {10 * short_s:g} s",
        f"{short_mb:,.0f} MB in {short_s:g} s",
    )


def report(bench: Bench) -> Iterator[Row]:
    requests = 100_000 if bench.quick else 10_000_000
    recording = bench.folder.parent / f"recording-{requests}"
    before = Usage.so_far()
    with started(module("benchmarks.large_report", requests, "--keep", recording)) as child:
        said = child.process.stdout.read()
        usage = Usage.so_far(child) - before
        if not (found := re.search(r"([\d.]+) s in all, ([\d,]+) MB", said)):
            raise child.failure()
    for line in said.splitlines():
        bench.say(line)
    bench.say(f"other work took {usage.noise:.0%} of the machine")
    seconds, peak_mb = float(found[1]), float(found[2].replace(",", ""))
    what = f"Report on {requests:,} requests"
    yield Row(f"{what}, time", Goal("under", 60, " s"), seconds, f"{seconds:.1f} s")
    yield Row(f"{what}, memory", Goal("under", 2000, " MB"), peak_mb, f"{peak_mb:,.0f} MB")
