"""Each kind of `load`, and each source of cases, as the loader reads it."""

from pathlib import Path

import numpy as np
import pytest

from stagestorm.load.control import LoadShare
from stagestorm.load.sender import scheduled
from stagestorm.plan.ready import ready_profiles

PROFILES = ["baseline", "burst", "ramp", "smoke", "soak", "spike", "steps", "wave"]


def phases(loaded):
    return [(w.name, w.description, w.duration_s) for w in loaded.outline.phases]


def test_the_ready_profiles():
    assert list(ready_profiles()) == PROFILES


@pytest.mark.parametrize("name", PROFILES)
def test_a_profile_scales_to_any_base_and_length(load, name):
    usual = load(f"load: {name}").outline
    scaled = load(f"load: {{profile: {name}, base: 50/s, duration: 7s}}").outline
    assert scaled.duration_s == 7
    assert scaled.scheduled == pytest.approx(usual.scheduled * 10 * 7 / usual.duration_s, abs=5)
    assert scaled.warmup_s / 7 == pytest.approx(usual.warmup_s / usual.duration_s)


def test_steps_are_1x_10x_and_100x(load):
    loaded = load("load: steps\nexpect: [p95 < 1s during 100x]")
    assert phases(loaded) == [("1x", "1x", 20), ("10x", "10x", 20), ("100x", "100x", 20)]


def test_a_profile_from_the_command_line_replaces_the_load_and_keeps_its_base(load):
    text = "load: {base: 2/s, arrivals: uniform, phases: [{rate: 1x, duration: 1s}]}"
    assert load(text, "load.profile=smoke").outline.scheduled == 20
    assert load(text, "load.profile=smoke").traffic.schedule.arrivals == "uniform"


def test_a_profiles_keys_and_phases_can_be_set(load):
    loaded = load("load: spike", "load.base=1/s", "load.phases.spike.rate=3x")
    assert loaded.outline.scheduled == 20 + 30 + 30


def test_a_profile_of_ones_own(load):
    Path("mine.yaml").write_text("phases: [{name: a, rate: 2x, duration: 3s}]")
    assert load("load: {profile: mine.yaml, base: 1/s}").outline.scheduled == 6


def test_a_saved_plan_gives_the_same_load(load):
    loaded = load("load: {profile: baseline, duration: 14s}")
    loaded.draft.save(Path("saved.yaml"))
    assert load(Path("saved.yaml").read_text()).outline == loaded.outline


TRACE = "Timestamp,Request tokens,Response tokens\n10,5,7\n30,6,\n12,8,9\n"


def test_a_trace_replays_its_gaps_and_carries_its_token_counts(load):
    Path("log.csv").write_text(TRACE)
    loaded = load(
        "load: {trace: log.csv, speed: 10x, time_unit: s}\nexpect: [max < 1s during trace]"
    )
    schedule = loaded.traffic.schedule
    arrivals = list(scheduled(LoadShare(schedule, 1, []), schedule))
    assert [arrival.due_s for arrival in arrivals] == [0, 0.2, 2]
    assert [a.metadata.get("output_tokens") for a in arrivals] == [7, 9, None]
    assert loaded.outline.duration_s > 2


@pytest.mark.parametrize("column", ["count", "Requests/s", "qps"])
def test_a_log_of_totals_is_not_replayed_as_single_requests(problems, column):
    Path("log.csv").write_text(f"time_s,{column}\n0,450\n1,550\n")
    assert "look like totals" in problems("load: {trace: log.csv}")[0]


def test_a_replay_that_is_cut_says_so(load):
    Path("log.csv").write_text(TRACE)
    loaded = load("load: {trace: log.csv, time_unit: s, duration: 5s}")
    assert loaded.outline.scheduled == 2
    assert "after 2 of its 3 rows" in " ".join(loaded.remarks)


def test_a_long_trace_is_replayed_whole(load):
    times_s = np.cumsum(np.random.default_rng(0).integers(0, 9, 5000)) / 100
    Path("log.csv").write_text("time\n" + "\n".join(map(str, times_s)))
    schedule = load("load: {trace: log.csv, time_unit: s}").traffic.schedule
    shares = [LoadShare(schedule, 1, [], turns=(index,), period=3) for index in range(3)]
    arrivals = sorted(arrival for share in shares for arrival in scheduled(share, schedule))
    assert [arrival.due_s for arrival in arrivals] == pytest.approx(times_s - times_s[0])


def test_cases_from_a_file_with_their_tags(load):
    Path("cases.csv").write_text("input,expect.route,tags\nrefund,billing,money\nhi,chat,\n")
    outline = load("cases: cases.csv\nexpect: [p50(tag=money) < 1s]").outline
    assert (outline.cases, outline.tags) == (2, {"money": [0]})


def test_a_bad_case_is_placed_in_its_own_file(problems):
    Path("cases.yaml").write_text("- input: a\n- input: b\n  outcome: blokced\n")
    (problem,) = problems("cases: cases.yaml")
    assert "cases.yaml:3" in problem
    assert "Did you mean 'blocked'?" in problem


def test_a_key_in_a_cases_metadata_is_a_secret(load):
    loaded = load("cases: [{input: a, metadata: {api_key: hunter22}}]")
    loaded.draft.save(Path("saved.yaml"))
    assert "hunter22" not in Path("saved.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("load: spkie\nexpect: [p50 < 1s during spike]", "Did you mean 'spike'?"),
        ("load: {base: 5/s}", "needs one of profile, phases, trace, users and locustfile"),
        ("load: {users: 5, base: 5/s}", "has users, which does not go with base"),
        ("load: {profile: smoke, phases: [{rate: 1/s, duration: 1s}]}", "does not go with profile"),
        ("load: {profile: smoke, warmup: 10s}", "all warm-up"),
        ("load: {profile: steps, base: 20000/s}", "above the limit of 1,000,000/s"),
        ("load: {profile: smoke, base: 1000/s, duration: 700h}", "1,000,000,000 requests"),
        ("load: {users: 1, duration: 9999h}", "the limit is 31"),
        ("load: {trace: plan.yml}", "Did you mean 'plan.yaml'?"),
        ("load: {users: 2}\nexpect: [p50 < 1s during user]", "Did you mean 'users'?"),
        ("load: {locustfile: plan.yaml, users: 1}", "target.function: has no effect"),
        ("load: {trace: plan.yaml, speed: 1e-320}", "load.speed: must be greater"),
        ("cases: absent.csv", "there is no file absent.csv"),
        ("target: {http: 'https://api.invalid/ask'}", "--allow-host api.invalid"),
        ("target: {openai: {base_url: 'https://api.invalid/v1', model: m}}", "--allow-host"),
        ("target: {}\nload: {locustfile: plan.yaml, host: 'http://api.invalid'}", "--allow-host"),
        ("target: {http: {service: web}}", "unknown service 'web'"),
        (
            "faults: [{type: timeout, dependency: target, start: 1s, duration: 1s}]",
            "has an address",
        ),
    ],
)
def test_one_mistake_is_one_problem(problems, text, said):
    (problem,) = problems(text)
    assert said in problem
