import itertools
from pathlib import Path

import pytest

LOAD = """load:
  phases: [{name: calm, rate: 10/s, duration: 10s}, {name: peak, rate: 10/s, duration: 50s}]
"""


def fault(times):
    return f"{LOAD}faults: [{{type: disconnect, dependency: db, {times}}}]"


@pytest.mark.parametrize(
    ("times", "spans"),
    [
        ("start: 2s, duration: 1s", [(2, 3)]),
        ("during: peak", [(10, 60)]),
        ("during: peak, duration: 5s", [(10, 15)]),
        ("during: calm, duration: 1s, every: 4s", [(0, 1), (4, 5), (8, 9)]),
        ("start: 50s, duration: 2s, every: 4s", [(50, 52), (54, 56), (58, 60)]),
        (
            "start: 1s, duration: 100ms, every: 300ms, until: 1.7s",
            [(1, 1.1), (1.3, 1.4), (1.6, 1.7)],
        ),
    ],
)
def test_when_a_fault_is_active(load, times, spans):
    loaded = load(fault(times))
    assert loaded.plan.faults[0].spans == spans
    (window,) = loaded.outline.faults
    assert (window.start_s, window.end_s) == (spans[0][0], spans[-1][1])


def test_during_follows_a_profile_that_is_scaled(load):
    text = "load: {profile: spike, duration: 6s}\n"
    text += "faults: [{type: timeout, dependency: db, during: spike}]"
    assert load(text).plan.faults[0].spans == [(2, 3)]


MENU = """random_faults:
  during: peak
  duration: 2s
  every: 6s
  menu:
    - {type: disconnect, dependency: db}
    - {type: latency, dependency: db, delay: 1s}
"""


@pytest.mark.parametrize("seed", range(20))
def test_random_faults_use_the_whole_menu_inside_their_phase_and_never_overlap(load, seed):
    faults = load(f"seed: {seed}\n{LOAD}{MENU}").plan.faults
    assert {fault.type for fault in faults[:2]} == {"disconnect", "latency"}
    edges = [10, *(edge for fault in faults for edge in fault.spans[0]), 60.001]
    assert all(earlier < later for earlier, later in itertools.pairwise(edges))


def test_random_faults_begin_after_the_warmup(load):
    menu = "{duration: 1s, every: 3s, menu: [{type: disconnect, dependency: db}]}"
    outline = load(f"load: baseline\nrandom_faults: {menu}").outline
    assert outline.faults[0].start_s > outline.warmup_s == 10


def test_the_seed_decides_them_and_the_saved_plan_spells_them_out(load):
    loaded = load(f"seed: 1\n{LOAD}{MENU}")
    assert loaded.outline == load(f"seed: 1\n{LOAD}{MENU}").outline
    assert loaded.outline.faults != load(f"seed: 2\n{LOAD}{MENU}").outline.faults
    loaded.draft.save(Path("saved.yaml"))
    assert "random_faults" not in Path("saved.yaml").read_text()
    assert load(Path("saved.yaml").read_text()).outline == loaded.outline


def test_a_mistake_in_the_menu_is_placed_on_its_line_once(problems):
    (problem,) = problems(LOAD + MENU.replace("delay", "dealy"))
    assert problem.startswith("plan.yaml:9: random_faults.menu[1].dealy: unknown key")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (fault("duration: 1s"), "needs `start` and `duration`, or `during`"),
        (fault("start: 1s"), "needs the key 'duration'"),
        (fault("during: paek"), "Did you mean 'peak'?"),
        (fault("during: peak, start: 1s"), "does not go with `during`"),
        (fault("during: calm, duration: 11s"), "phase calm ends at 10s"),
        (fault("start: 1s, duration: 2s, every: 2s"), "to leave a gap"),
        (fault("start: 1s, duration: 2s, until: 9s"), "needs `every`"),
        (fault("start: 1s, duration: 1s, every: 2s, until: 99s"), "repeats until 99s"),
        (LOAD + MENU.replace("6s", "90s"), "of the menu's 2 faults"),
        (fault("during: peak") + "\nsteady: [p50 < 1s during calm]", "takes no window"),
        (fault("during: peak") + "\nabort: [eror_rate > 5%]", "Did you mean 'error_rate'?"),
        (fault("during: peak") + "\nabort: [ok < 50]", "true from the start"),
        (fault("during: calm") + "\nsteady: [p50 < 1s]", "Start that fault later"),
        ("steady: [p50 < 1s]", "no fault for it to come before"),
    ],
)
def test_one_mistake_is_one_problem(problems, text, said):
    (problem,) = problems(text)
    assert said in problem
