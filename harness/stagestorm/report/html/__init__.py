"""Writes `report.html`, a single file that needs nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from markupsafe import escape

from stagestorm.judge.summary import Summary
from stagestorm.masking import MASK
from stagestorm.outcomes import Outcome
from stagestorm.record.fault_problems import CallsUnseen
from stagestorm.record.folder import write_whole
from stagestorm.record.manifest import Manifest
from stagestorm.record.reader import Labels, Recording
from stagestorm.report.html.against_load import against_load
from stagestorm.report.html.bins import Bins, ExactLatencies, numbers
from stagestorm.report.html.charts import HARNESS_ROLES, timeline
from stagestorm.report.html.page import render_page
from stagestorm.report.html.routes import Matrix, MatrixBuilder
from stagestorm.report.html.totals import COLUMNS, BinnedTotals
from stagestorm.report.repeat import from_saved_plan, saved_command
from stagestorm.report.tables import TextTable
from stagestorm.report.text import printable
from stagestorm.units import count_of, format_bytes, format_ms

REPORT = "report.html"

_FOR_ROUTES = {"requests": ("id", "case", "kind", "got"), "events": ("request",)}

_BUSY_PERCENT = 90
# The harness's delay matters once it is this share of the latency, and long enough to notice.
_NOTABLE_SHARE = 0.1
_NOTABLE_MS = 10


def write_report(folder: Path, summary: Summary, recording: Recording | None = None) -> None:
    """Raises OSError, and then leaves no partial file."""
    recording = recording or Recording.open(folder)
    manifest = recording.manifest
    outline = manifest.plan
    totals, latencies, matrix = _add_up(recording)
    over_time = timeline(totals, outline)
    command = saved_command(folder)
    page = render_page(
        "report.html.jinja",
        "report.js",
        summary=summary,
        manifest=manifest,
        bins=totals.bins,
        timeline=over_time,
        against_load=against_load(totals, latencies, outline, summary, over_time.faults),
        matrix=matrix,
        health=_health(totals, manifest, summary),
        # Escaped here, because the template shortens plain text and that would break a command.
        command=escape(printable(command or from_saved_plan(folder.absolute()))),
        command_was_saved=bool(command),
        mask=MASK,
    )
    write_whole(folder / REPORT, page.encode())


def _add_up(recording: Recording) -> tuple[BinnedTotals, ExactLatencies, Matrix | None]:
    """Reads one batch at a time, and only the columns that the report draws."""
    outline = recording.manifest.plan
    rows, end_s = _extent(recording)
    bins = Bins.fitting(end_s, rows)
    totals = BinnedTotals(bins, latencies := ExactLatencies(bins.count, rows))
    routes = MatrixBuilder(outline, max(rows, outline.scheduled))
    for table, columns in COLUMNS.items():
        more = _FOR_ROUTES.get(table, ()) if outline.routes else ()
        for batch in _batches(recording, table, [*columns, *more]):
            getattr(totals, table)(batch)
            if more:
                getattr(routes, table)(batch)
    return totals, latencies, routes.matrix() if outline.routes else None


def _extent(recording: Recording) -> tuple[int, float]:
    """The number of requests, and how long the run really went on."""
    manifest, rows, last_s = recording.manifest, 0, 0.0
    for batch in _batches(recording, "requests", ["due_s", "outcome", "latency_ms"]):
        rows += batch.num_rows
        ended_s = numbers(batch, "due_s") + np.nan_to_num(numbers(batch, "latency_ms")) / 1000
        sent = ~Labels.of(batch["outcome"]).among([Outcome.UNSENT])
        last_s = float(ended_s.max(initial=last_s, where=sent))
    # Processes are sampled until the run ends, even if no request does.
    sampled_s = [numbers(b, "at_s").max() for b in _batches(recording, "resources", ["at_s"])]
    planned_s = manifest.plan.duration_s
    stopped = manifest.signal or manifest.cut_short or manifest.aborted or manifest.unsteady
    may_have_stopped = stopped or manifest.problems
    last_sample_s = min(planned_s, max(sampled_s, default=0.0))
    end_s = max(last_s, last_sample_s if may_have_stopped else planned_s)
    # The last answers come just after the load ends. A bin for them would show a false drop.
    if abs(end_s - planned_s) <= Bins.fitting(planned_s, rows).width_s:
        end_s = planned_s
    return rows, float(end_s) or min(1.0, planned_s) or 1.0


def _batches(recording: Recording, table: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for part in recording.parts(table, columns):
        yield from (batch for batch in part.to_batches() if batch.num_rows)


@dataclass(frozen=True)
class _Health:
    """How the harness itself did, which tells whether the figures are the target's."""

    warnings: list[str]
    facts: dict[str, str]
    processes: TextTable
    machines: TextTable


def _health(totals: BinnedTotals, manifest: Manifest, summary: Summary) -> _Health:
    delay, unsent = summary.own_delay_ms, summary.outcomes[Outcome.UNSENT]
    # The judge decides whether a `CallsUnseen` is a problem.
    problems = (each for each in manifest.problems if not isinstance(each, CallsUnseen))
    warnings = [str(why) for why in dict.fromkeys([manifest.cut_short, *problems]) if why]
    if unsent:
        warnings.append(f"It did not send {count_of(unsent, 'request')}.")
    if delay.p99 and delay.p99 > max(_NOTABLE_MS, _NOTABLE_SHARE * (summary.latency_ms.p99 or 0)):
        warnings.append(f"Its own delay, {format_ms(delay.p99)} at P99, shows in the latency.")

    # With a server as the target, the actors run nothing but the harness's client.
    own_roles = (*HARNESS_ROLES, "actor") if manifest.plan.remote else HARNESS_ROLES
    percents, rss_bytes, rows = totals.cpu_percent.series(), totals.rss_bytes.series(), []
    for name, samples in totals.cpu_samples.series().items():
        role = totals.roles.get(name, "")
        mean = percents[name].sum() / samples.sum()
        busiest = (percents[name] / np.maximum(samples, 1)).max()
        memory = format_bytes(np.nanmax(rss_bytes[name]))
        rows.append([name, role, f"{mean:.0f}%", f"{busiest:.0f}%", memory])
        if role in own_roles and busiest >= _BUSY_PERCENT:
            warnings.append(f"{name} reached {busiest:.0f}% of a core.")
    rows.sort(key=lambda row: row[1] not in own_roles)

    delays_ms = {"P50": delay.p50, "P95": delay.p95, "P99": delay.p99, "worst": delay.max}
    delays = [f"{name} {format_ms(ms)}" for name, ms in delays_ms.items() if ms is not None]
    facts = {
        "own delay": ", ".join(delays) or "not measured",
        "sent": f"{summary.scheduled - unsent:,} of {summary.scheduled:,}",
        "faults injected": f"{len(totals.faults):,} of {len(manifest.plan.faults):,}",
        "TCP proxy": summary.proxy,
    }
    columns = ["process", "role", "mean CPU", "peak CPU", "peak memory"]
    return _Health(warnings, facts, TextTable(columns, rows), _machines(summary))


def _machines(summary: Summary) -> TextTable:
    columns = ["machine", "actors", "load workers", "clock offset", "matched to"]
    rows = [
        [
            node.name,
            ", ".join(map(str, node.actors)) or "-",
            str(node.workers),
            f"{node.clock_offset_ms:+,.1f}ms",
            f"±{format_ms(node.clock_error_ms)}",
        ]
        for node in summary.nodes
    ]
    return TextTable(columns, rows)
