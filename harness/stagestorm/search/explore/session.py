"""One exploration, from start to finish: run what it asks for, and keep its folder current."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.errors import SetupError, suggest
from stagestorm.plan.document import Document
from stagestorm.plan.loader import PlanSource, as_written
from stagestorm.plan.options import Options
from stagestorm.record.folder import needing_room, slug, write_whole
from stagestorm.report.progress import Progress
from stagestorm.report.text import one_line
from stagestorm.search.explore.account import Account, Ending, account_of
from stagestorm.search.explore.bench import Bench
from stagestorm.search.explore.exploration import Exploration
from stagestorm.search.explore.menu import TYPES
from stagestorm.search.explore.minimal import minimal_plan
from stagestorm.search.explore.model import RECOVERY, WRONG, Place, Terms
from stagestorm.search.explore.notebook import Discovery
from stagestorm.search.explore.terminal import trial_line
from stagestorm.search.explore.terms import Max, ceiling_of, remarks_on, terms_of
from stagestorm.search.trials import OutOfTime, StoppedByGuard, Trials, open_trials

ACCOUNT = "explore.json"
_MINIMAL = "minimal"


@dataclass(frozen=True)
class Wishes:
    budget_s: float
    seed: int | None = None
    recovery_s: float | None = None
    skip: Sequence[str] = ()
    most: Max | None = None


@dataclass(frozen=True)
class Explored:
    folder: Path
    terms: Terms
    account: Account


async def explore(
    source: PlanSource, options: Options, wishes: Wishes, progress: Progress, interrupt: Interrupt
) -> Explored:
    """Raises SetupError and Interrupted, but only before the first trial has ended."""
    opening = open_trials(source, options, "explore", wishes.budget_s, interrupt, progress)
    async with opening as trials:
        session = _Session(trials, as_written(source, options.overrides), wishes)
        progress.say(one_line(f"Exploring {trials.base.plan.name}. Trials go to {trials.out}"))
        book = session.exploration.book
        if ceiling := ceiling_of(trials.base, session.terms, wishes.most):
            progress.say(ceiling)
            book.notes.append(ceiling)
        ended: Ending
        try:
            ended = await session.run(progress)
        except OutOfTime:
            ended = "budget"
        except StoppedByGuard as stop:
            book.outbound_stop, ended = str(stop), "outbound"
        except Interrupted:
            if not trials.done:
                raise
            ended = "interrupted"
        except SetupError as error:
            if not book.trials:
                raise
            book.notes.append(f"A trial could not start: {error}")
            ended = "error"
        return Explored(trials.out, session.terms, session.save(ended, interrupt.number))


class _Session:
    def __init__(self, trials: Trials, written: Document, wishes: Wishes) -> None:
        base = trials.base
        self.terms = terms_of(base, wishes.recovery_s, wishes.skip, wishes.most)
        seed = base.plan.seed if wishes.seed is None else wishes.seed
        self.exploration = Exploration(self.terms, seed, wishes.budget_s)
        self.exploration.book.notes += remarks_on(base)
        self._trials, self._written = trials, written
        self._bench = Bench(trials, self.terms)
        self._plans: list[str] = []

    async def run(self, progress: Progress) -> Ending:
        book, steps = self.exploration.book, self.exploration.steps()
        step = next(steps, None)
        while step:
            asked, seen = step, await self._bench.observe(step.candidate)
            if not book.trials:
                _check_skips(self.terms.skip, seen.places)
            # Time passes between trials too.
            took_s = round(book.left_s - self._trials.left_s, 3)
            step, seen = None, msgspec.structs.replace(seen, took_s=took_s)
            with suppress(StopIteration):
                step = steps.send(seen)
            progress.say(one_line(trial_line(book, asked, seen)))
            await asyncio.to_thread(self.save, "running")
        if book.unhealthy:
            return "unhealthy"
        return "budget" if book.unwatched or any(self.exploration.untried()) else "exhausted"

    def save(self, ended: Ending, signal: int | None = None) -> Account:
        trials, base = self._trials, self._trials.base
        with needing_room(trials.out):
            for discovery in self.exploration.book.discoveries[len(self._plans) :]:
                self._plans.append(self._write_plan(discovery))
            folders = {t.number: t.folder.relative_to(trials.out).as_posix() for t in trials.done}
            account = account_of(
                self.exploration, base.plan.name, ended, self._bench.rules, self._plans, folders
            )
            if signal:
                account.exit_code = 128 + signal
            text = msgspec.json.format(msgspec.json.encode(account))
            write_whole(trials.out / ACCOUNT, text + b"\n")
        return account

    def _write_plan(self, discovery: Discovery) -> str:
        book, base, symptom = self.exploration.book, self._trials.base, discovery.symptom.name
        kind = symptom if symptom in (WRONG, RECOVERY) else symptom.split()[0]
        places = [fault.place for fault in discovery.minimal.faults] or ["load"]
        stem = f"{len(self._plans) + 1}-{slug('-'.join([kind, *places]))}"
        shape = self._bench.shape(discovery.minimal)
        description = f"Fails on {symptom} under {book.describe(discovery.minimal)}."
        name = f"{self._written.data['name']}-{stem}"
        text, needed = minimal_plan(self._written, base.draft, shape, name, description)
        path = Path(_MINIMAL, f"{stem}.yaml")
        (self._trials.out / _MINIMAL).mkdir(exist_ok=True)
        write_whole(self._trials.out / path, text.encode())
        if needed:
            book.notes.append(f"{path} holds no secret. To run it, set {', '.join(needed)}.")
        return path.as_posix()


def _check_skips(skip: Sequence[str], places: Collection[Place]) -> None:
    """A misspelt name would let faults at what was to be spared."""
    paths = [place.name.split(".") for place in places]
    names = {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}
    known = {*TYPES, *names, *(f"{kind}:{place.name}" for kind in TYPES for place in places)}
    for name in skip:
        if name not in known:
            hint = suggest(name, sorted({*TYPES, *names}))
            raise SetupError(f"--skip: '{name}' is not a place or a type of fault. {hint}")
