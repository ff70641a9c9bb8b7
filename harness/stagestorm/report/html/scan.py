"""Reads a saved run a batch at a time, and only the columns that the report draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stagestorm.outcomes import Outcome
from stagestorm.record.reader import Recording
from stagestorm.report.html.bins import Bins, Labels, numbers
from stagestorm.report.html.latencies import ExactLatencies
from stagestorm.report.html.routes import Matrix, Routes
from stagestorm.report.html.tally import COLUMNS, Tally

_FOR_ROUTES = {"requests": ("id", "case", "kind", "got"), "events": ("request",)}


@dataclass(frozen=True)
class Scan:
    tally: Tally
    latencies: ExactLatencies
    matrix: Matrix | None


def scan(recording: Recording) -> Scan:
    manifest = recording.manifest
    rows, end_s = _extent(recording)
    bins = Bins.fitting(end_s, rows)
    tally = Tally(bins, latencies := ExactLatencies(bins.count, rows))
    routes = Routes(manifest.plan, max(rows, manifest.plan.scheduled))
    for table, columns in COLUMNS.items():
        more = _FOR_ROUTES.get(table, ()) if manifest.plan.routes else ()
        for batch in _batches(recording, table, [*columns, *more]):
            getattr(tally, table)(batch)
            if more:
                getattr(routes, table)(batch)
    return Scan(tally, latencies, routes.matrix() if manifest.plan.routes else None)


def _extent(recording: Recording) -> tuple[int, float]:
    """The number of requests, and how long the run really went on."""
    manifest, rows, last_s = recording.manifest, 0, 0.0
    for batch in _batches(recording, "requests", ["due_s", "outcome", "latency_ms"]):
        rows += batch.num_rows
        ended_s = numbers(batch, "due_s") + np.nan_to_num(numbers(batch, "latency_ms")) / 1000
        sent = ~Labels.of(batch["outcome"]).among(Outcome.UNSENT)
        last_s = float(ended_s.max(initial=last_s, where=sent))
    # Processes are sampled for as long as the run goes on, whatever became of its requests.
    sampled_s = [numbers(b, "at_s").max() for b in _batches(recording, "resources", ["at_s"])]
    planned_s = manifest.plan.duration_s
    stopped = any(
        (
            manifest.signal,
            manifest.cut_short,
            manifest.aborted,
            manifest.unsteady,
            manifest.problems,
        )
    )
    end_s = max(last_s, min(planned_s, max(sampled_s, default=0.0)) if stopped else planned_s)
    # The last answers come just after the load ends, and that is no drop in goodput.
    if abs(end_s - planned_s) <= Bins.fitting(planned_s, rows).width_s:
        end_s = planned_s
    return rows, float(end_s) or min(1.0, planned_s) or 1.0


def _batches(recording: Recording, table: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for part in recording.parts(table, columns):
        yield from (batch for batch in part.to_batches() if batch.num_rows)
