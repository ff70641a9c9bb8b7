"""Runs the trials, and saves what they come to after each."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.errors import SetupError
from stagestorm.plan.loader import PlanSource
from stagestorm.plan.options import Options
from stagestorm.record.folder import needing_room, write_whole
from stagestorm.report.progress import Progress
from stagestorm.search.capacity.claim import Ending
from stagestorm.search.capacity.finding import Capacity, conclude, tried
from stagestorm.search.capacity.holds import next_trial
from stagestorm.search.capacity.notes import per_s
from stagestorm.search.capacity.reading import Observed, cut_off, observe
from stagestorm.search.capacity.showing import opening_lines, page, progress_line, waiting_lines
from stagestorm.search.capacity.terms import Terms, terms_of
from stagestorm.search.ceiling import ceiling_line
from stagestorm.search.trials import OutOfTime, StoppedByGuard, Trials, open_trials
from stagestorm.units import format_s

DATA, PAGE = "capacity.json", "capacity.html"


@dataclass(frozen=True)
class Question:
    fault: str | None
    most_per_s: float | None
    hold_s: float
    budget_s: float


async def find_capacity(
    source: PlanSource,
    options: Options,
    question: Question,
    interrupt: Interrupt,
    progress: Progress,
) -> tuple[Capacity, Path]:
    """Raises SetupError and Interrupted, but only before the first trial has ended."""
    if any(change.path.startswith("load.phases") for change in options.overrides):
        raise SetupError("--set load.phases: capacity sets the phases itself. Try --base or --max.")
    began_at, say, budget_s = time.monotonic(), progress.say, question.budget_s
    async with open_trials(source, options, "capacity", budget_s, interrupt, progress) as trials:
        done: list[tuple[Observed, str]] = []
        name = trials.base.draft.secrets.mask(trials.base.plan.name)

        def save(ended: Ending, remark: str | None = None) -> Capacity:
            took_s = time.monotonic() - began_at
            capacity = conclude(name, question.fault, terms, done, ended, took_s, remark)
            with needing_room(trials.out):
                data = msgspec.json.format(msgspec.json.encode(capacity))
                write_whole(trials.out / DATA, data + b"\n")
                write_whole(trials.out / PAGE, page(capacity).encode())
            return capacity

        try:
            terms = terms_of(trials.base, question.fault, question.most_per_s, question.hold_s)
            for line in opening_lines(terms):
                say(line)
            if options.allowed_hosts:
                say(ceiling_line(per_s(terms.limits.most_per_s), terms.limits.most_is_peak))
            while await _try_next(trials, terms, done, say):
                save("unfinished")
        except OutOfTime as error:
            return save("budget", str(error)), trials.out
        except StoppedByGuard as stop:
            return save("outbound", str(stop)), trials.out
        except (Interrupted, SetupError) as error:
            if not done:
                raise
            stopped = isinstance(error, Interrupted)
            return save("interrupted") if stopped else save("error", str(error)), trials.out
        return save("finished"), trials.out


async def _try_next(
    trials: Trials, terms: Terms, done: list[tuple[Observed, str]], say: Callable[[str], None]
) -> bool:
    readings = [observed.reading for observed, _ in done]
    if (step := next_trial(readings, terms.limits, trials.left_s - terms.warmup_s)) is None:
        return False
    if (needed_s := terms.warmup_s + step.takes_s) > trials.left_s:
        raise OutOfTime(
            f"the next trial, at {per_s(step.rate_per_s)}, needs {format_s(round(needed_s, 1))}"
        )
    for line in waiting_lines(step):
        say(line)
    await trials.rest(step.rest_s)
    cut = cut_off(step, readings)
    trial = await trials.run(f"{step.rate_per_s:g}-per-s", terms.changes(step, len(done), cut))
    observed = await asyncio.to_thread(observe, step, trial.summary, trial.recording(), cut)
    done.append((observed, trial.folder.relative_to(trials.out).as_posix()))
    say(progress_line(len(done), tried(*done[-1]), trials.left_s))
    return True
