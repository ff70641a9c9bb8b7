"""The harness's own health: whether the figures above it can be laid at the target's door."""

from dataclasses import dataclass

import numpy as np

from stagestorm.judge.summary import Summary
from stagestorm.outcomes import Outcome
from stagestorm.record.fault_problems import CallsUnseen
from stagestorm.record.manifest import Manifest
from stagestorm.report.html.charts import HARNESS_ROLES
from stagestorm.report.html.tally import Tally
from stagestorm.report.tables import Table
from stagestorm.units import count_of, format_bytes, format_ms

_BUSY_PERCENT = 90
# The harness's delay matters once it is this share of the latency, and long enough to notice.
_NOTABLE_SHARE = 0.1
_NOTABLE_MS = 10


@dataclass(frozen=True)
class Health:
    warnings: list[str]
    facts: dict[str, str]
    processes: Table
    machines: Table


def health(tally: Tally, manifest: Manifest, summary: Summary) -> Health:
    delay, unsent = summary.own_delay_ms, summary.outcomes[Outcome.UNSENT]
    # Whether a fault whose calls went unseen tested nothing is the judge's to say.
    problems = (each for each in manifest.problems if not isinstance(each, CallsUnseen))
    warnings = [str(why) for why in dict.fromkeys([manifest.cut_short, *problems]) if why]
    if unsent:
        warnings.append(f"It did not send {count_of(unsent, 'request')}.")
    if delay.p99 and delay.p99 > max(_NOTABLE_MS, _NOTABLE_SHARE * (summary.latency_ms.p99 or 0)):
        warnings.append(f"Its own delay, {format_ms(delay.p99)} at P99, shows in the latency.")

    # With a server as the target, the actors run nothing but the harness's client.
    own_roles = (*HARNESS_ROLES, "actor") if manifest.plan.remote else HARNESS_ROLES
    percents, rss_bytes, rows = tally.cpu_percent.series(), tally.rss_bytes.series(), []
    for name, samples in tally.cpu_samples.series().items():
        role = tally.roles.get(name, "")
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
        "faults injected": f"{len(tally.faults):,} of {len(manifest.plan.faults):,}",
        "TCP proxy": summary.proxy,
    }
    columns = ["process", "role", "mean CPU", "peak CPU", "peak memory"]
    return Health(warnings, facts, Table(columns, rows), _machines(summary))


def _machines(summary: Summary) -> Table:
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
    return Table(columns, rows)
