"""Runs an exploration's trials, and saves its report and minimal plans after each."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from stagestorm.engine.interrupt import Interrupt
from stagestorm.plan.document import Document
from stagestorm.plan.loader import PlanSource, as_written
from stagestorm.plan.options import Options
from stagestorm.record.folder import needing_room, slug, write_whole
from stagestorm.report.progress import Progress
from stagestorm.report.text import one_line
from stagestorm.search.explore.conclusion import ExploreEnding, ExploreReport, report_of
from stagestorm.search.explore.exploration import Exploration
from stagestorm.search.explore.minimal import minimal_plan
from stagestorm.search.explore.model import (
    RECOVERY,
    WRONG,
    Candidate,
    Discovery,
    ExploreSettings,
    Observation,
)
from stagestorm.search.explore.observe import observe
from stagestorm.search.explore.order import check_skips, explored_types
from stagestorm.search.explore.planning import (
    MaxLoad,
    left_out_notes,
    max_load_notice_of,
    rules_of,
    settings_of,
    trial_plan_of,
)
from stagestorm.search.explore.views import trial_line
from stagestorm.search.trial_plan import TrialPlan
from stagestorm.search.trials import STOPS, Trials, early_ending, open_trials

REPORT_FILE = "explore.json"
_MINIMAL = "minimal"


@dataclass(frozen=True)
class ExploreOptions:
    budget_s: float
    seed: int | None = None
    recovery_s: float | None = None
    skip: Sequence[str] = ()
    max_load: MaxLoad | None = None


@dataclass(frozen=True)
class ExploreResult:
    folder: Path
    settings: ExploreSettings
    report: ExploreReport


async def run_exploration(
    source: PlanSource,
    options: Options,
    asked: ExploreOptions,
    progress: Progress,
    interrupt: Interrupt,
) -> ExploreResult:
    """Raises SetupError and Interrupted, but only before the first trial has ended."""
    opening = open_trials(source, options, "explore", asked.budget_s, interrupt, progress)
    async with opening as trials:
        running = _ExploreRun(trials, as_written(source, options.overrides), asked)
        progress.say(one_line(f"Exploring {trials.base.plan.name}. Trials go to {trials.out}"))
        state = running.exploration.state
        if notice := max_load_notice_of(trials.base, running.settings, asked.max_load):
            progress.say(notice)
            state.notes.append(notice)
        ended: ExploreEnding
        try:
            ended = await running.run(progress)
        except STOPS as stop:
            ended = early_ending(stop, has_results=bool(state.trials))
            if ended == "outbound":
                state.outbound_stop = str(stop)
            elif ended == "error":
                state.notes.append(f"A trial could not start: {stop}")
        return ExploreResult(trials.out, running.settings, running.save(ended, interrupt.number))


class _ExploreRun:
    def __init__(self, trials: Trials, written: Document, asked: ExploreOptions) -> None:
        base = trials.base
        self.settings = settings_of(base, asked.recovery_s, asked.skip, asked.max_load)
        explored_types(asked.skip)  # A broken entry point is reported before any trial.
        seed = base.plan.seed if asked.seed is None else asked.seed
        self.exploration = Exploration(self.settings, seed, asked.budget_s)
        self.exploration.state.notes += left_out_notes(base)
        self._trials, self._written = trials, written
        self._runner = CandidateRunner(trials, self.settings)
        self._plans: list[str] = []

    async def run(self, progress: Progress) -> ExploreEnding:
        state, steps = self.exploration.state, self.exploration.steps()
        step = next(steps, None)
        while step:
            ran, seen = step, await self._runner.observe(step.candidate)
            if not state.trials:
                check_skips(self.settings.skip, seen.places)
            # Time passes between trials too.
            took_s = round(state.left_s - self._trials.left_s, 3)
            step, seen = None, replace(seen, took_s=took_s)
            with suppress(StopIteration):
                step = steps.send(seen)
            progress.say(one_line(trial_line(state, ran, seen)))
            await asyncio.to_thread(self.save, "running")
        if state.unhealthy:
            return "unhealthy"
        return "budget" if state.unwatched or any(self.exploration.untried()) else "exhausted"

    def save(self, ended: ExploreEnding, signal: int | None = None) -> ExploreReport:
        trials, base = self._trials, self._trials.base
        with needing_room(trials.out):
            for discovery in self.exploration.state.discoveries[len(self._plans) :]:
                self._plans.append(self._write_plan(discovery))
            folders = {t.number: t.relative_folder for t in trials.done}
            report = report_of(
                self.exploration, base.plan.name, ended, self._runner.rules, self._plans, folders
            )
            if signal:
                report.exit_code = 128 + signal
            trials.save_json(REPORT_FILE, report)
        return report

    def _write_plan(self, discovery: Discovery) -> str:
        state, base, symptom = self.exploration.state, self._trials.base, discovery.symptom.name
        kind = symptom if symptom in (WRONG, RECOVERY) else symptom.split()[0]
        places = [fault.place for fault in discovery.minimal.faults] or ["load"]
        stem = f"{len(self._plans) + 1}-{slug('-'.join([kind, *places]))}"
        trial_plan = self._runner.trial_plan(discovery.minimal)
        description = f"Fails on {symptom} under {state.describe(discovery.minimal)}."
        text, needed = minimal_plan(self._written, base.draft, trial_plan, stem, description)
        path = Path(_MINIMAL, f"{stem}.yaml")
        (self._trials.out / _MINIMAL).mkdir(exist_ok=True)
        write_whole(self._trials.out / path, text.encode())
        if needed:
            state.notes.append(f"{path} holds no secret. To run it, set {', '.join(needed)}.")
        return path.as_posix()


class CandidateRunner:
    """Runs candidates as real trials.

    The healthy run at the usual load must come first, because its timing sizes the other trials.
    """

    def __init__(self, trials: Trials, settings: ExploreSettings) -> None:
        self.rules = rules_of(trials.base)
        self._trials, self._settings = trials, settings
        self._healthy: Observation | None = None
        """The latest run at the lowest load, of those before the first fault."""
        self._healthy_load = math.inf
        self._faults_began = False

    def trial_plan(self, candidate: Candidate) -> TrialPlan:
        return trial_plan_of(candidate, self._healthy, self._trials.base, self.rules)

    async def observe(self, candidate: Candidate) -> Observation:
        """Raises what `Trials.run` does."""
        plan, left_s = self._trials.base.plan, self._trials.left_s
        trial_plan = self.trial_plan(candidate)
        label = "-and-".join(fault["name"] for fault in trial_plan.faults) or "healthy"
        trial = await self._trials.run(label, trial_plan)
        seen = await asyncio.to_thread(
            observe,
            trial.recording(),
            trial.summary,
            candidate.faults,
            plan,
            self._healthy,
            self._settings.recovery_s,
        )
        self._faults_began |= bool(candidate.faults)
        if not self._faults_began and candidate.load <= self._healthy_load:
            self._healthy, self._healthy_load = seen, candidate.load
        return replace(seen, number=trial.number, took_s=round(left_s - self._trials.left_s, 3))
