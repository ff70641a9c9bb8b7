"""Runs the trials that the replay needs and the live run did not make."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from benchmarks.explore.planted import SETTINGS, Flaw
from benchmarks.explore.replay import SEEDS, NotRecorded, Replay, shows
from benchmarks.explore.store import Recorded, read_trials, write_trials
from stagestorm.engine.interrupt import Interrupt
from stagestorm.plan.options import Options
from stagestorm.search.explore.model import Candidate
from stagestorm.search.explore.run import CandidateRunner
from stagestorm.search.trials import open_trials

_BUDGET_S = 1800.0


def record(flaw: Flaw, out: Path, sample: int, say: Callable[[str], None]) -> None:
    """`sample` candidates that are inferred to reveal the flaw are run, and as many of the rest."""
    interrupt = Interrupt()
    interrupt.run(_record(flaw, out, sample, say, interrupt))


async def _record(
    flaw: Flaw, out: Path, sample: int, say: Callable[[str], None], interrupt: Interrupt
) -> None:
    recorded = read_trials(flaw.name)
    async with open_trials(flaw.plan, Options(out), "record", _BUDGET_S, interrupt) as trials:
        runner = CandidateRunner(trials, SETTINGS)
        await runner.observe(Candidate((), SETTINGS.usual_load))

        async def run(why: Literal["replay", "sample"], candidate: Candidate) -> None:
            if (seen := await runner.observe(candidate)).inconclusive_reason:
                seen = await runner.observe(candidate)
            result = f"{shows(flaw, seen)} {seen.inconclusive_reason}"
            say(f"{why}: {candidate} at {candidate.load:g}/s: {result}")
            recorded.append(Recorded(why, candidate, seen))
            write_trials(flaw.name, recorded)

        while missing := _missing(Replay(flaw, recorded)):
            await run("replay", missing)
        for candidate in _sample(flaw, recorded, sample):
            await run("sample", candidate)


def _missing(replay: Replay) -> Candidate | None:
    try:
        for seed in SEEDS:
            replay.guided(seed)
    except NotRecorded as error:
        return error.candidate
    return None


def _sample(flaw: Flaw, recorded: list[Recorded], size: int) -> list[Candidate]:
    """What is still to be run of it."""
    replay, draw = Replay(flaw, recorded), random.Random(flaw.name)
    unrun = [candidate for candidate in replay.space() if candidate not in replay.results]
    done = [flaw.is_within(trial.candidate) for trial in recorded if trial.why == "sample"]
    drawn = []
    for within in (True, False):
        some = [candidate for candidate in unrun if flaw.is_within(candidate) == within]
        drawn += draw.sample(some, min(len(some), max(0, size - done.count(within))))
    return drawn
