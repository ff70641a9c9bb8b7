"""The benchmark of `explore`, on the recordings that are kept with it."""

import math
import random
from statistics import fmean

import pytest
from benchmarks.explore import store, tables
from benchmarks.explore.planted import FLAWS, RECOVERY_S, SETTINGS
from benchmarks.explore.replay import NotRecorded, Replay, draws, shows
from benchmarks.processes import ROOT

from stagestorm.plan.loader import load_plan
from stagestorm.search.explore.model import Candidate, TrialFault
from stagestorm.search.explore.planning import settings_of

each_flaw = pytest.mark.parametrize("flaw", FLAWS.values(), ids=list(FLAWS))


def errors_on(*places, load=20):
    return Candidate.of([TrialFault("stage_error", "stage", place) for place in places], load)


@each_flaw
def test_the_replay_has_the_settings_that_the_command_has(flaw):
    assert settings_of(load_plan(flaw.plan), RECOVERY_S, ()) == SETTINGS


@each_flaw
def test_the_search_finds_each_flaw_in_its_recorded_trials(flaw):
    replay = Replay(flaw, store.read_trials(flaw.name))
    assert max(map(replay.guided, range(5))) <= len(replay.results)


def test_nothing_is_inferred_for_the_search():
    flaw = FLAWS["open_guard"]
    trials = [trial for trial in store.read_trials(flaw.name) if not shows(flaw, trial.seen)]
    with pytest.raises(NotRecorded, match=r"stage_empty on screen\.rules"):
        Replay(flaw, trials).guided(0)


def test_hindsight_never_picks_candidates_that_cannot_show_the_flaw():
    replay = Replay(FLAWS["empty_hybrid"], store.read_trials("empty_hybrid"))
    assert any(map(replay.reveals, replay.best_slice(replay.space())))


def test_random_search_draws_without_replacement():
    taken = [draws(9, 1, random.Random(seed)) for seed in range(1000)]
    assert (min(taken), max(taken), fmean(taken)) == (1, 9, pytest.approx(5, abs=0.3))
    assert draws(9, 0, random.Random(0)) == math.inf


@pytest.mark.parametrize(
    ("name", "candidate", "within", "exactly"),
    [
        ("stale_snapshot", errors_on("retrieve.database", "retrieve.replica"), True, True),
        ("stale_snapshot", errors_on("retrieve.database"), False, False),
        ("stuck_breaker", errors_on("retrieve.vectors", "route"), True, False),
        ("stuck_breaker", errors_on("retrieve.vectors", load=200), True, False),
        ("mixed_batch", errors_on("retrieve.live", load=200), True, True),
        ("mixed_batch", errors_on("retrieve.live"), False, False),
    ],
)
def test_exactly_the_cause_has_no_fault_and_no_load_to_spare(name, candidate, within, exactly):
    assert (FLAWS[name].is_within(candidate), FLAWS[name].is_exactly(candidate)) == (
        within,
        exactly,
    )


def test_the_page_has_the_recorded_figures():
    def rows(text):
        return {tuple(map(str.strip, line.split("|"))) for line in text.splitlines()}

    live, flaw = store.read_live(), FLAWS["open_guard"]
    made = (
        tables.flawed_table(FLAWS.values(), live),
        tables.twins_table(FLAWS.values(), live),
        tables.replay_table([tables.Compared.of(flaw, store.read_trials(flaw.name))]),
    )
    figures = {row for table in made for row in rows(table) if row[1] in FLAWS}
    assert len(figures) == 2 * len(FLAWS) + 1
    assert figures <= rows((ROOT / "docs/explore-benchmark.md").read_text())
