"""A fault from a user's package is explored by its own hints."""

import sys
from contextlib import suppress

import pytest
from msgspec.structs import replace

from stagestorm.errors import SetupError
from stagestorm.plan.loader import load_plan
from stagestorm.search.explore.exploration import Exploration
from stagestorm.search.explore.model import (
    Candidate,
    ExploreSettings,
    FaultPlace,
    Observation,
    Symptom,
)
from stagestorm.search.explore.order import check_skips, explored_types, menu_of
from stagestorm.search.explore.planning import trial_plan_of

MODULE = """
from typing import Literal

from stagestorm.faults.stage import StageFault
from stagestorm.plan.fault import Hints, Suggestion

class Shuffle(StageFault):
    explore = Hints(
        [
            Suggestion("stage", {"keep": 2}, main=True, only="lookup"),
            Suggestion("stage", {"keep": "all", "share": "25%"}),
        ]
    )

    type: Literal["shuffle"]
    keep: int | Literal["all"]
"""
PLAN = {"target": {"pipeline": "app:build"}, "load": "smoke"}
LOOKUP = FaultPlace("retrieve", "stage", 1.0, lookup=True)
SETTINGS = ExploreSettings(20, 20, max_load=20)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entry_point):
        (info := tmp_path / "shuffler-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: shuffler\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[stagestorm.faults]\n{entry_point}\n")
        (tmp_path / "shuffler.py").write_text(MODULE)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("shuffler", None)


def shuffles(place, settings=SETTINGS):
    ranks = menu_of(place, Observation(), settings)
    return [[fault for fault in rank if fault.type == "shuffle"] for rank in ranks]


def test_its_suggestions_are_tried_where_they_fit_and_make_valid_plans(install):
    install("shuffle = shuffler:Shuffle")
    (main,), (minor,) = shuffles(LOOKUP)
    assert shuffles(FaultPlace("answer", "stage")) == [[], [replace(minor, place="answer")]]
    assert shuffles(FaultPlace("db", "dependency", http=True, lookup=True)) == [[], []]
    assert shuffles(LOOKUP, ExploreSettings(20, 20, skip=("shuffle",))) == [[], []]
    assert str(main) == "shuffle keep=2 on retrieve"

    trial = trial_plan_of(Candidate.of([main, minor], 20), None, load_plan(PLAN), [])
    faults = load_plan(PLAN, trial.overrides).plan.faults
    assert {(fault.keep, fault.share) for fault in faults} == {(2, 1), ("all", 0.25)}


def test_a_flaw_that_only_it_shows_is_found_and_shrunk(install):
    install("shuffle = shuffler:Shuffle")
    exploration = Exploration(SETTINGS, 0, 300)
    steps = exploration.steps()
    with suppress(StopIteration):
        faults = next(steps).candidate.faults
        while True:
            wrong = (Symptom("wrong"),) * any(("keep", 2) in fault.keys for fault in faults)
            faults = steps.send(Observation((LOOKUP,), wrong, took_s=3)).candidate.faults
    (found,) = exploration.state.discoveries
    assert [(f.type, f.keys, f.share) for f in found.minimal.faults] == [
        ("shuffle", (("keep", 2),), 0.5)
    ]


def test_a_broken_entry_point_is_a_set_up_error_unless_it_is_skipped(install):
    install("scramble = shuffler:Missing")
    with pytest.raises(SetupError, match=r"shuffler:Missing.*--skip scramble"):
        explored_types()
    assert "stage_error" in explored_types(skip=["scramble"])
    check_skips(["scramble"], [LOOKUP])
