"""Runs a capacity search, and saves its report after each trial."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from stagestorm.engine.interrupt import Interrupt
from stagestorm.errors import SetupError
from stagestorm.plan.loader import PlanSource
from stagestorm.plan.options import Options
from stagestorm.record.folder import needing_room, write_whole
from stagestorm.report.progress import Progress
from stagestorm.search.capacity.analysis import TrialAnalysis, analyse, cut_off
from stagestorm.search.capacity.conclusion import (
    CapacityEnding,
    CapacityReport,
    conclude,
    per_s,
    trial_entry,
)
from stagestorm.search.capacity.holds import next_trial
from stagestorm.search.capacity.planning import CapacitySetup, capacity_setup
from stagestorm.search.capacity.views import opening_lines, page, progress_line, waiting_lines
from stagestorm.search.trial_plan import max_load_notice
from stagestorm.search.trials import STOPS, OutOfTime, Trials, early_ending, open_trials
from stagestorm.units import format_s

DATA, PAGE = "capacity.json", "capacity.html"


@dataclass(frozen=True)
class CapacityOptions:
    fault: str | None
    max_per_s: float | None
    hold_s: float
    budget_s: float


async def find_capacity(
    source: PlanSource,
    options: Options,
    asked: CapacityOptions,
    interrupt: Interrupt,
    progress: Progress,
) -> tuple[CapacityReport, Path]:
    """Raises SetupError and Interrupted, but only before the first trial has ended."""
    if any(change.path.startswith("load.phases") for change in options.overrides):
        raise SetupError("--set load.phases: capacity sets the phases itself. Try --base or --max.")
    began_at, say, budget_s = time.monotonic(), progress.say, asked.budget_s
    async with open_trials(source, options, "capacity", budget_s, interrupt, progress) as trials:
        setup = capacity_setup(trials.base, asked.fault, asked.max_per_s, asked.hold_s)
        done: list[TrialAnalysis] = []
        name = trials.base.draft.secrets.mask(trials.base.plan.name)

        def save(ended: CapacityEnding, remark: str | None = None) -> CapacityReport:
            took_s = time.monotonic() - began_at
            capacity = conclude(
                name, asked.fault, setup.limits, setup.criteria, done, ended, took_s, remark
            )
            with needing_room(trials.out):
                trials.save_json(DATA, capacity)
                write_whole(trials.out / PAGE, page(capacity).encode())
            return capacity

        for line in opening_lines(setup.criteria):
            say(line)
        if options.allowed_hosts:
            say(max_load_notice(per_s(setup.limits.max_per_s), setup.limits.max_is_peak))
        try:
            while analysis := await _run_next_trial(trials, setup, done, say):
                done.append(analysis)
                say(progress_line(len(done), trial_entry(analysis), trials.left_s))
                save("unfinished")
        except STOPS as stop:
            ended = early_ending(stop, has_results=bool(done))
            return save(ended, None if ended == "interrupted" else str(stop)), trials.out
        return save("finished"), trials.out


async def _run_next_trial(
    trials: Trials, setup: CapacitySetup, done: list[TrialAnalysis], say: Callable[[str], None]
) -> TrialAnalysis | None:
    history = [analysis.measurement for analysis in done]
    if (spec := next_trial(history, setup.limits, trials.left_s - setup.warmup_s)) is None:
        return None
    if (needed_s := setup.warmup_s + spec.takes_s) > trials.left_s:
        raise OutOfTime(
            f"the next trial, at {per_s(spec.rate_per_s)}, needs {format_s(round(needed_s, 1))}"
        )
    for line in waiting_lines(spec):
        say(line)
    await trials.sleep(spec.rest_s)
    cut = cut_off(spec, history)
    trial = await trials.run(f"{spec.rate_per_s:g}-per-s", setup.trial_plan(spec, len(done), cut))
    analysis = await asyncio.to_thread(analyse, spec, trial.summary, trial.recording(), cut)
    return replace(analysis, folder=trial.relative_folder)
