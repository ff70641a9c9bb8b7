"""How long `stagestorm report` takes on a large run, and how much memory.

    python benchmarks/large_report.py 10000000

It writes a generated recording, runs the real command on it, and prints what that cost. Each
request has six stage rows, a routing event and a call to a dependency. There are two faults, with
retries, fallbacks, refusals and wrong answers, 20 tags and nine expectations.

With `--writer`, it instead feeds as many requests to the code that saves a run in progress.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from stagestorm.outcomes import Outcome
from stagestorm.record.manifest import Manifest, Outline, Window
from stagestorm.record.rows import EventRow, RequestRow, StageRow, StageStatus
from stagestorm.record.saver import Saver
from stagestorm.record.tables import TABLES, parquet_writer

PER_S = 10_000
CASES = 1000
STAGES = ["guard", "router", "retrieve", "rerank", "answer", "polish"]
ROUTES = ["billing", "returns", "shipping", "technical"]
OUTCOMES = ["ok", "degraded", "wrong", "error", "timeout"]
ROWS_PER_GROUP = 50_000

Columns = dict[str, Any]


def outline_of(requests: int) -> Outline:
    tenth_s = requests / PER_S / 10
    windows = (
        Window("baseline", "phase", 0.0, 2 * tenth_s),
        Window("peak", "phase", 2 * tenth_s, 8 * tenth_s),
        Window("db-down", "fault", 3 * tenth_s, tenth_s, type="disconnect", family="tcp", aim="db"),
        Window("throttled", "fault", 6 * tenth_s, tenth_s, family="http", aim="llm"),
    )
    expectations = (
        *("p95 < 1s", "p99 < 1s during peak", "p99(stage=retrieve) < 1s", "qps > 100"),
        *("error_rate < 50% during db-down", "recovery < 3s after db-down", "route_accuracy > 90%"),
        *("amplification(dependency=llm) < 2 during throttled", "wrong_rate(tag=tag-3) < 1%"),
    )
    return Outline(
        "large",
        requests,
        5.0,
        windows,
        expectations,
        tags={f"tag-{n}": list(range(n, CASES, 20)) for n in range(20)},
        routes={route: list(range(n, CASES, len(ROUTES))) for n, route in enumerate(ROUTES)},
        cases=CASES,
        counted=("llm",),
    )


def labels(codes: Any, names: list[str], only: Any = None) -> pa.Array:
    indices = pa.array(np.asarray(codes, np.int32), mask=None if only is None else ~only)
    return pa.DictionaryArray.from_arrays(indices, names)


def rows_of(
    ids: Any, outline: Outline, random: np.random.Generator
) -> Iterator[tuple[str, Columns]]:
    size, due_s, case = len(ids), ids / PER_S, random.integers(CASES, size=len(ids))
    down, throttled = ((due_s >= f.start_s) & (due_s < f.end_s) for f in outline.faults)
    code = np.where(down, random.choice(5, size, p=[0.1, 0.6, 0.05, 0.2, 0.05]), 0)
    stage_ms = random.lognormal(1.5, 0.6, (size, len(STAGES)))
    lag_ms, queue_ms, service_ms = *random.exponential(0.4, (2, size)), stage_ms.sum(axis=1)
    bad, actor, zeros = code >= 2, ids % 8, np.zeros(size)
    yield "requests", {
        "id": ids, "case": case, "due_s": due_s, "outcome": labels(code, OUTCOMES), "actor": actor,
        "latency_ms": np.where(code == 4, 5000.0, lag_ms + queue_ms + service_ms),
        "send_lag_ms": lag_ms, "queue_ms": queue_ms, "service_ms": service_ms,
        "check_delay_ms": queue_ms / 10, "checked": code < 3,
        "kind": labels(code, ["", "-", "check:answer.text", "ConnectError", "deadline"], bad),
        "stage": labels(zeros + 2, STAGES, bad),
        "message": labels(zeros, ["All connection attempts failed"], bad).cast(pa.string()),
        "phase": labels(due_s >= outline.phases[1].start_s, ["baseline", "peak"]),
    }  # fmt: skip
    yield "stages", {
        "request": ids.repeat(len(STAGES)),
        "stage": labels(np.tile(np.arange(len(STAGES)), size), STAGES),
        "at_s": (due_s[:, None] + (stage_ms.cumsum(axis=1) - stage_ms) / 1000).ravel(),
        "duration_ms": stage_ms.ravel(),
        "status": labels(np.outer(code == 3, np.arange(len(STAGES)) == 2).ravel(), ["ok", "fail"]),
        "left_running": np.outer(code == 4, np.arange(len(STAGES)) == 2).ravel(),
    }  # fmt: skip
    for kind, subject, among, value in (
        ("route.decided", "router", zeros == 0, labels(case % len(ROUTES), ROUTES)),
        ("retry.scheduled", "retrieve", down, labels(zeros, ["1"])),
        ("fallback.used", "retrieve", code == 1, labels(zeros, ["cache"])),
    ):
        yield "events", {
            "at_s": due_s[among] + 0.005, "type": labels(zeros[among], [kind]),
            "subject": labels(zeros[among], [subject]), "value": value.filter(among),
            "actor": actor[among], "request": ids[among],
            "data": labels(zeros[among], [f'{{"stage": "{subject}"}}']).cast(pa.string()),
        }  # fmt: skip
    refused = throttled & (random.random(size) < 0.3)
    yield "calls", {
        "at_s": due_s + 0.02, "dependency": labels(zeros, ["llm"]),
        "method": labels(zeros, ["POST"]), "path": labels(zeros, ["/v1/chat"]).cast(pa.string()),
        "fingerprint": random.integers(1 << 62, size=size), "status": np.where(refused, 429, 200),
        "duration_ms": stage_ms[:, 4], "retry_after_s": pa.array(zeros + 1, mask=~refused),
        "fault": labels(zeros, ["throttled"], refused),
    }  # fmt: skip


def rows_of_the_run(outline: Outline) -> Iterator[tuple[str, Columns]]:
    yield "events", {
        "at_s": [at_s for fault in outline.faults for at_s in (fault.start_s, fault.end_s)],
        "type": ["fault.started", "fault.ended"] * 2,
        "subject": [fault.name for fault in outline.faults for _ in range(2)],
    }  # fmt: skip
    at_s = np.arange(0, outline.duration_s, 0.25)
    for actor in range(8):
        yield "resources", {
            "at_s": at_s, "process": [f"actor-{actor}"] * len(at_s), "role": ["actor"] * len(at_s),
            "rss_bytes": np.full(len(at_s), 150_000_000), "cpu_percent": np.full(len(at_s), 50.0),
        }  # fmt: skip


def write_recording(folder: Path, requests: int) -> None:
    """Column by column: through the rows that a run makes, ten million would take minutes."""
    outline, random = outline_of(requests), np.random.default_rng(7)
    files = {t: parquet_writer(folder / f"{t}.parquet", schema) for t, schema in TABLES.items()}

    def write(rows: Iterator[tuple[str, Columns]]) -> None:
        for table, columns in rows:
            if size := len(next(iter(columns.values()))):
                schema = TABLES[table]
                arrays = [
                    pa.array(columns.get(f.name, pa.nulls(size))).cast(f.type) for f in schema
                ]
                files[table].write_table(pa.table(arrays, schema=schema), ROWS_PER_GROUP)

    for first in range(0, requests, ROWS_PER_GROUP):
        ids = np.arange(first, min(requests, first + ROWS_PER_GROUP))
        # Rows are saved as their requests end, which is nearly but not quite in order.
        write(rows_of(ids[np.argsort(ids + 300 * random.random(len(ids)))], outline, random))
    write(rows_of_the_run(outline))
    for file in files.values():
        file.close()
    Manifest(plan=outline, complete=True).save(folder)


def measure_report(folder: Path, requests: int) -> None:
    if not (folder / "run.json").exists():
        write_recording(folder, requests)
    rows = {t: pq.read_metadata(folder / f"{t}.parquet").num_rows for t in TABLES}
    print(", ".join(f"{count:,} {table}" for table, count in rows.items()))
    began_at = time.monotonic()
    command = [sys.executable, "-m", "stagestorm", "report", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, used = os.wait4(process.pid, 0)
    # The recording has wrong answers, so a report that got to its end exits with 1.
    if os.waitstatus_to_exitcode(status) != 1:
        sys.exit("The report failed.")
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"report: {used.ru_utime + used.ru_stime:.1f} s of CPU, "
        f"{time.monotonic() - began_at:.1f} s in all, {peak_bytes / 1e6:,.0f} MB at the peak"
    )


def measure_writer(folder: Path, requests: int) -> None:
    """In batches of a quarter of a second, as a run's rows come."""
    manifest, size = Manifest(plan=outline_of(requests)), PER_S // 4
    random, cpu_s, rows = np.random.default_rng(7), 0.0, 0
    with Saver(folder, manifest, b"", folder) as saver:
        for first in range(0, requests, size):
            drawn = list(enumerate(random.lognormal(1.5, 0.6, (size, 6)).tolist(), first))
            ended = [
                RequestRow(n, 0, n / PER_S, Outcome.OK, 0, ms[0], ms[1], ms[2], ms[3], ms[4], True)
                for n, ms in drawn
            ]
            stages = [
                StageRow(n, stage, n / PER_S + took_ms, took_ms, StageStatus.OK)
                for n, ms in drawn
                for stage, took_ms in zip(STAGES, ms, strict=True)
            ]
            events = [
                EventRow(n / PER_S, "route.decided", "router", "billing", 0, n) for n, _ in drawn
            ]
            began_s = time.process_time()
            saver.requests(ended)
            saver.stages(stages)
            saver.events(events)
            cpu_s += time.process_time() - began_s
            rows += len(ended) + len(stages) + len(events)
            if first + size in (requests // 10, requests):
                print(
                    f"writer, after {first + size:,} requests: {cpu_s / rows * 1e6:.2f} µs of CPU "
                    f"a row, {psutil.Process().memory_info().rss / 1e6:,.0f} MB"
                )
        saver.finish(manifest)


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("requests", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder to keep the recording in, and reuse")
    parser.add_argument("--writer", action="store_true", help="measure saving, not reporting")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        (measure_writer if options.writer else measure_report)(folder, options.requests)


if __name__ == "__main__":
    main()
