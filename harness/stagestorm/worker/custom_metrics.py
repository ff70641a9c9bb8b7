"""Computes a plan's own metrics once, in a process of its own, for the manifest to keep.

So judging a saved run never imports the user's code, and still works once that code is gone.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from stagestorm.judge.expectations import stated
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import scope_of
from stagestorm.masking import Secrets
from stagestorm.outcomes import Outcome
from stagestorm.processes.call import NoAnswer, call_in_subprocess
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.manifest import CustomValue, Manifest
from stagestorm.record.reader import Recording
from stagestorm.targets.calling import takes
from stagestorm.targets.references import describe, resolve
from stagestorm.worker.assignment import Assignment

_TIMEOUT_S = 120.0
_NAME = "metrics"


async def custom_values(
    supervisor: Supervisor, assignment: Assignment, folder: Path
) -> dict[str, CustomValue]:
    """By the text of the expectation. One that is missing could not be computed."""
    own = replace(assignment, log=str(supervisor.log_of(_NAME)))
    try:
        return await call_in_subprocess(
            supervisor, _NAME, _compute, own, Path(assignment.folder, folder), timeout_s=_TIMEOUT_S
        )
    except NoAnswer:
        return {}


def _compute(assignment: Assignment, folder: Path) -> dict[str, CustomValue]:
    plan, recording = assignment.enter(), Recording(folder, Manifest.load(folder))
    ledger, outline = Ledger(recording), recording.manifest.plan
    rows = recording.read("requests").sort_values("id", ignore_index=True)
    views = (rows, *_best_and_worst_case(rows, ledger))
    values = {}
    for clause in (expectation.clause for expectation in stated(outline)):
        if clause.metric not in outline.custom_metrics:
            continue
        mask = ledger.select(scope_of(clause, outline)).mask
        try:
            metric = resolve(plan.metrics[clause.metric], assignment.search_paths)
            if takes(metric, "events"):
                metric = partial(_with_events, metric, recording.read("events"))
            observed, *bounds = (_number(metric, view[mask]) for view in views)
            values[clause.text] = CustomValue(
                observed, min(observed, *bounds), max(observed, *bounds)
            )
        except (Exception, SystemExit) as error:
            reason = Secrets.of_run(assignment.secrets).excerpt(describe(error))
            values[clause.text] = CustomValue(error=f"the plan's metric failed: {reason}")
    return values


def _best_and_worst_case(rows: pd.DataFrame, ledger: Ledger) -> tuple[pd.DataFrame, pd.DataFrame]:
    outcomes = rows["outcome"].cat.set_categories([str(outcome) for outcome in Outcome])
    without_lag_ms = rows["latency_ms"] - rows["send_lag_ms"].where(~ledger.timed_out, 0.0)
    best = rows.assign(
        outcome=outcomes.mask(ledger.harness_failed, str(Outcome.OK)),
        latency_ms=without_lag_ms.mask(ledger.harness_failed, 0.0),
    )
    worst = rows.assign(
        outcome=outcomes.mask(ledger.harness_failed, str(Outcome.TIMEOUT)),
        latency_ms=rows["latency_ms"].mask(ledger.harness_failed, ledger.outline.timeout_s * 1000),
    )
    return best, worst


def _with_events(metric: Callable[..., Any], events: pd.DataFrame, rows: pd.DataFrame) -> Any:
    return metric(rows, events=events[events["request"].isin(rows["id"])].copy())


def _number(metric: Callable[[pd.DataFrame], Any], rows: pd.DataFrame) -> float:
    value = float(metric(rows.copy()))
    if not math.isfinite(value):
        raise ValueError(f"it returned {value}")
    return value
