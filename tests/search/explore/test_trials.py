"""A trial's plan, the observation read from its recording, and the minimal plan."""

import json
import textwrap

import pytest
from msgspec.structs import replace

from recordings import fault, over_time, record, request
from stagestorm.errors import SetupError
from stagestorm.judge.verdict import judge
from stagestorm.outcomes import Outcome
from stagestorm.plan.loader import as_written, load_plan
from stagestorm.plan.options import overrides_of
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.fault_problems import CertificateRejected, NoStageCall
from stagestorm.record.manifest import CustomValue
from stagestorm.record.outbound import ProbeResult
from stagestorm.record.problems import WorkerLost
from stagestorm.record.reader import Recording
from stagestorm.record.rows import CallRow, EventRow, Exchange
from stagestorm.search.explore.minimal import minimal_plan
from stagestorm.search.explore.model import (
    Candidate,
    ExploreSettings,
    FaultPlace,
    Observation,
    TrialFault,
)
from stagestorm.search.explore.observe import observe
from stagestorm.search.explore.order import check_skips, explored_types, menu_of
from stagestorm.search.explore.planning import rules_of, settings_of, trial_plan_of

QUICK = Observation(p95_s=0.01, per_s=100)
EMPTY = TrialFault("stage_empty", "stage", "retrieve")
PHASES = [
    {"name": "calm", "rate": "30/s", "duration": "10s"},
    {"name": "peak", "rate": "90/s", "duration": "10s"},
]
DB = {"db": {"upstream": "http://127.0.0.1:1", "env": "DB"}}


def plan(**keys):
    return {"target": {"pipeline": "app:build"}, "load": {"phases": PHASES}, **keys}


def texts(clauses):
    return [clause.text for clause in clauses]


def trial_of(source, candidate, healthy=QUICK, overrides=()):
    loaded = load_plan(source, overrides)
    trial_plan = trial_plan_of(candidate, healthy, loaded, rules_of(loaded))
    return load_plan(source, [*overrides, *trial_plan.overrides])


def test_a_trial_of_a_quick_target_is_short_and_a_slow_ones_is_scaled():
    quick = trial_of(plan(), Candidate((EMPTY,), 20))
    assert quick.outline.duration_s <= 3
    assert quick.plan.target.timeout_s <= 3
    slow = trial_of(plan(), Candidate((EMPTY,), 20), Observation(p95_s=2.0))
    assert slow.plan.faults[0].duration_s >= 4
    assert slow.plan.target.timeout_s >= 10


def test_every_fault_on_a_menu_makes_a_valid_plan():
    places = [
        FaultPlace("retrieve.primary", "stage", lookup=True),
        FaultPlace("app:search", "call", error="app:Down"),
        FaultPlace("db", "dependency", http=True, lookup=True),
        FaultPlace("db", "dependency"),
    ]
    menus = [menu_of(place, Observation(headroom_s=0.1), ExploreSettings(1, 1)) for place in places]
    faults = {fault for menu in menus for fault in (*menu.main, *menu.minor)}
    trial = trial_of(plan(dependencies=DB), Candidate.of(faults, 20))
    assert {fault.type for fault in trial.plan.faults} == set(explored_types())


@pytest.mark.parametrize("name", ["retreive", "cpu_pressure", "cpu_pressure:retrieve.primary"])
def test_a_skip_that_would_skip_nothing_is_refused(name):
    places = [FaultPlace("retrieve.primary", "stage")]
    check_skips(["retrieve", "stage_hang", "stage_error:retrieve.primary"], places)
    with pytest.raises(SetupError, match=name):
        check_skips([name], places)


@pytest.mark.parametrize(
    ("load", "loads"),
    [({"users": 4, "think": "10ms"}, (4, 4)), ({"profile": "spike", "base": "2/s"}, (2, 200))],
)
def test_any_load_becomes_a_level_one(load, loads):
    settings = settings_of(load_plan(plan(load=load)), None, ())
    assert (settings.usual_load, settings.peak_load) == loads
    assert len(trial_of(plan(load=load), Candidate((EMPTY,), 20)).outline.phases) == 1


def test_a_change_to_a_profiles_phase_does_not_reach_a_trial():
    overrides = overrides_of({"load.phases.0.rate": "3/s"})
    trial = trial_of(plan(load="spike"), Candidate((), 20), overrides=overrides)
    assert trial.plan.load.phases[0].rate.per_s(None) == 20


def test_expectations_are_applied_or_left_out():
    own = [{"name": "down", "type": "stage_error", "stage": "a", "start": "12s", "duration": "1s"}]
    applied = {
        "error_rate < 5%": "error_rate < 5%",
        "p95 < 1s during peak": "p95 < 1s",
        "p95 < 50ms during calm": "",
        "p99 < 2s during down": "",
        "qps > 20": "",
        "ok > 100": "",
        "recovery < 7s after down": "",
    }
    source = plan(faults=own, expect=list(applied))
    assert {rule.stated: rule.applied for rule in rules_of(load_plan(source))} == applied
    assert settings_of(load_plan(source), None, ()).recovery_s == 7
    assert settings_of(load_plan(source), None, ()).bound_loads == (90,)
    assert texts(trial_of(source, Candidate((), 90)).plan.expectations) == [
        "error_rate < 5%",
        "p95 < 1s",
    ]
    assert texts(trial_of(source, Candidate((), 150)).plan.expectations) == ["error_rate < 5%"]


def test_the_speed_of_a_stream_does_not_depend_on_the_load():
    source = plan(target={"openai": {"simulate": "openai"}}, expect=["tokens_per_s_p5 > 20"])
    assert [rule.applied for rule in rules_of(load_plan(source))] == source["expect"]


def part(name, kind="transform", last=False):
    facts = {"stage": name, "kind": kind, "inner": False, "last": last}
    return EventRow(-1.0, "part.known", name, "0", 0, None, json.dumps(facts))


def ran(name, after_s, ms, found=False):
    data = json.dumps({"ms": ms, "found": found})
    return [EventRow(n / 50 + after_s, "part.ran", name, "0", 0, n, data) for n in range(150)]


def seen_in(folder, during, faults=(EMPTY,), after=None, expect=(), source=None, **more):
    """Three seconds of requests, with the faults in the second."""
    rows = over_time(
        lambda s: request() if s < 1 else during if s < 2 else after or request(), 3, 50
    )
    windows = [replace(fault(f"f{n}", 1.0, 1.0), aim=f.place) for n, f in enumerate(faults)]
    events = [part("retrieve", "enrich"), part("spare"), part("answer", last=True)]
    events += [*ran("retrieve", 0, 8, found=True), *ran("answer", 0.01, 1, found=True)]
    for at_s, kind in ((1.0, FAULT_STARTED), (2.0, FAULT_ENDED)):
        events += [EventRow(at_s, kind, window.name) for window in windows]
    folder.mkdir(exist_ok=True)
    record(folder, rows, expect, seconds=3, faults=windows, events=events, **more)
    recording, own = Recording.open(folder), load_plan(source or plan()).plan
    return observe(recording, judge(recording), faults, own, Observation(headroom_s=0.2))


def wrong(path, got='"I made it up"'):
    return request(
        "wrong", kind=f"check:{path}", expected="the policy", got=got, got_empty=got in ('""', "[]")
    )


def names(seen):
    return [symptom.name for symptom in seen.symptoms]


def test_an_answer_from_an_empty_retrieval_is_a_symptom(tmp_path):
    seen = seen_in(tmp_path, wrong("answer.text"))
    assert (names(seen), seen.conclusive, seen.lingering) == (["wrong"], True, "")
    assert {p.name: (p.use, p.lookup) for p in seen.places} == {
        "retrieve": (1, True),
        "spare": (0, False),
        "answer": (1, False),
    }


def test_a_wrong_answer_to_a_single_request_counts_but_not_against_a_fault(tmp_path):
    probes = (ProbeResult(0, Outcome.WRONG, 1.0),)
    assert seen_in(tmp_path / "a", request(), faults=(), probes=probes).shows("wrong")
    seen = seen_in(tmp_path / "b", request(), probes=probes)
    assert (seen.wrong_unprovoked, seen.conclusive) == (True, False)


def test_a_rejected_certificate_spoils_a_trial(tmp_path):
    rejected = (CertificateRejected("llm", "unknown ca"),)
    assert not seen_in(tmp_path, wrong("answer.text"), problems=rejected).shows("wrong")


def test_a_check_on_the_emptied_stage_is_set_aside_until_the_fault_is_over(tmp_path):
    injected = wrong("retrieve.documents", "[]")
    seen = seen_in(tmp_path / "a", injected, expect=["goodput > 99%"])
    assert (names(seen), set(seen.set_aside)) == ([], {"wrong", "goodput > 99%"})
    assert names(seen_in(tmp_path / "b", injected, after=injected)) == ["wrong"]


@pytest.mark.parametrize(
    ("path", "counts"),
    [("$.retrieve.documents", False), ("retrieve[0]", False), ("retrieved", True), ("$", True)],
)
def test_a_check_on_the_emptied_stage_is_known_however_its_path_is_written(tmp_path, path, counts):
    assert bool(seen_in(tmp_path, wrong(path, "[]")).shows("wrong")) == counts


def test_a_metric_of_the_plans_is_not_taken_for_wrong_answers_by_its_name(tmp_path):
    text = "wrong_language < 1%"
    own = {"custom_values": {text: CustomValue(0.3, 0.3, 0.3)}}
    outline = {"custom_metrics": ("wrong_language",)}
    assert names(seen_in(tmp_path, request(), expect=[text], outline=outline, **own)) == [text]


@pytest.mark.parametrize(
    ("text", "injected", "counts"),
    [
        ("status_429(dependency=db) == 0", 429, False),
        ("status_4xx == 0", 429, False),
        ("status_2xx_rate > 99%", 503, False),
        ("status_429 == 0", 503, True),
    ],
)
def test_a_status_that_the_fault_itself_gave_is_set_aside(tmp_path, text, injected, counts):
    faults = (TrialFault("http_status", "dependency", "db", status=injected),)
    calls = [
        CallRow(n / 50 + 0.001, "db", "GET", "/", n, 429 if 50 <= n < 100 else 200, 1.0)
        for n in range(150)
    ]
    seen = seen_in(
        tmp_path, request(), faults, expect=[text], source=plan(dependencies=DB), calls=calls,
        outline={"counted": ("db",)},
    )  # fmt: skip
    assert (names(seen), list(seen.set_aside)) == (([text], []) if counts else ([], [text]))


@pytest.mark.parametrize(("kind", "counts"), [("timeout", False), ("disconnect", True)])
def test_a_stream_that_the_fault_itself_held_up_is_set_aside(tmp_path, kind, counts):
    slow, text = (
        request()._replace(exchange=Exchange(200, tokens_per_s=2.0)),
        "tokens_per_s_p5 > 20",
    )
    seen = seen_in(tmp_path, slow, (TrialFault(kind, "dependency", "db"),), expect=[text])
    assert names(seen) == [text] * counts


def test_a_dependency_is_emptied_in_place_of_the_stage_that_calls_it(tmp_path):
    calls = [CallRow(n / 50 + 0.001, "db", "GET", "/query", n, 200, 5.0) for n in range(150)]
    more = {"source": plan(dependencies=DB), "calls": calls, "outline": {"counted": ("db",)}}
    seen = seen_in(
        tmp_path, wrong("answer.text", '""'), [TrialFault("http_empty", "dependency", "db")], **more
    )
    assert [(p.name, p.caller) for p in seen.places if p.lookup] == [("db", "retrieve")]
    assert names(seen) == ["wrong"]


@pytest.mark.parametrize(
    ("kind", "got", "got_empty", "counts"),
    [
        ("http_empty", "any words at all", True, False),
        ("http_empty", "[]", None, True),
        ("http_malformed", '"Refunds ta<!>"', False, False),
        ("http_malformed", '"Refunds are instant."', False, True),
    ],
)
def test_a_damaged_reply_that_was_passed_on_is_set_aside(tmp_path, kind, got, got_empty, counts):
    row = request("wrong", kind="check:answer.text", got=got, got_empty=got_empty)
    seen = seen_in(tmp_path, row, [TrialFault(kind, "dependency", "db")])
    assert (names(seen), seen.set_aside) == ((["wrong"], ()) if counts else ([], ("wrong",)))


def test_an_open_error_counts_only_if_the_plan_forbids_it(tmp_path):
    error = request("error", kind="ConnectionError")
    assert names(seen_in(tmp_path / "a", error)) == []
    assert names(seen_in(tmp_path / "b", error, expect=["error_rate < 1%"])) == ["error_rate < 1%"]


@pytest.mark.parametrize(("delay_ms", "counts"), [(250, False), (50, True)])
def test_a_delay_that_alone_breaks_a_bound_is_set_aside(tmp_path, delay_ms, counts):
    delay = TrialFault("stage_delay", "stage", "retrieve", delay_ms)
    seen = seen_in(tmp_path, request(latency_ms=400), [delay], expect=["p95 < 220ms"])
    assert (bool(seen.symptoms), bool(seen.set_aside)) == (counts, not counts)


@pytest.mark.parametrize(
    ("after", "how"),
    [
        (request("degraded"), "fallback"),
        (request("timeout"), "failing"),
        (request(latency_ms=300), "slow"),
    ],
)
def test_a_target_that_has_not_recovered_at_the_end_lingers(tmp_path, after, how):
    assert seen_in(tmp_path, after, after=after).lingering == how


def test_a_fault_that_met_nothing_is_not_a_harness_error(tmp_path):
    idle = NoStageCall("f0", "retrieve", 1.0)
    seen = seen_in(tmp_path / "a", request(), problems=(idle,))
    assert (seen.unmet, seen.inconclusive_reason) == ((EMPTY,), "")
    seen = seen_in(tmp_path / "b", wrong("answer.text"), problems=(WorkerLost("locust-0"),))
    assert (seen.unmet, seen.shows("wrong"), seen.conclusive) == ((), None, False)


def observed(folder, what, faults=(), expect=(), source=None, seconds=3, **more):
    """Any faults are in the second second."""
    windows = [fault(f"f{n}", 1.0, 1.0) for n, _ in enumerate(faults)]
    record(folder, over_time(what, seconds, 50), expect, seconds=seconds, faults=windows, **more)
    recording = Recording.open(folder)
    return observe(recording, judge(recording), faults, load_plan(source or plan()).plan)


@pytest.mark.parametrize(
    ("until_s", "own", "found"),
    [
        (0.03, [], []),
        (0.5, [], ["fallback_rate < 1%"]),
        (0.5, ["degraded_rate < 30% during calm"], []),
    ],
)
def test_fallbacks_with_no_fault_count_if_clear_and_not_allowed(tmp_path, until_s, own, found):
    seen = observed(
        tmp_path, lambda s: request("degraded" if s < until_s else "ok"), source=plan(expect=own)
    )
    assert names(seen) == found


def test_a_growing_backlog_rules_a_load_out_and_is_no_symptom(tmp_path):
    seen = observed(tmp_path, lambda s: request(latency_ms=20 + 900 * s))
    assert (names(seen), seen.lingering) == ([], "slow")


def test_a_wrong_answer_in_the_warm_up_is_not_the_faults(tmp_path):
    def what(due_s):
        return wrong("answer.text") if due_s < 0.1 else request()

    seen = observed(tmp_path, what, [EMPTY], outline={"warmup_s": 0.5})
    assert (seen.wrong_unprovoked, seen.shows("wrong"), seen.set_aside) == (True, None, ())


@pytest.mark.parametrize(
    ("expect", "found"), [([], []), (["recovery < 4s after f0"], ["recovery"])]
)
def test_a_target_that_stays_down_is_one_symptom_and_only_once_watched(tmp_path, expect, found):
    faults = [EMPTY, TrialFault("stage_error", "stage", "spare")]
    seen = observed(
        tmp_path, lambda s: request("error" if s >= 1 else "ok"), faults, expect, seconds=8
    )
    assert (names(seen), seen.lingering, seen.inconclusive_reason) == (found, "failing", "")
    assert (seen.undecided, seen.recovery_undecided) == ((), False)


def test_a_watch_that_ends_too_soon_leaves_recovery_undecided(tmp_path):
    def what(due_s):
        return request("error" if due_s >= 1 else "ok")

    assert observed(tmp_path, what, [EMPTY], ["recovery < 4s after f0"]).recovery_undecided


def test_errors_that_come_back_after_recovery_are_a_symptom(tmp_path):
    def what(due_s):
        return request("error" if 1 <= due_s < 2 or 3.5 <= due_s < 3.6 else "ok")

    seen = observed(tmp_path, what, [EMPTY], seconds=8)
    assert [(s.name, s.is_relapse) for s in seen.symptoms] == [
        ("error_rate < 1% once recovered", True)
    ]


def test_a_minimal_plan_loads_from_anywhere_and_holds_no_secret(tmp_path, monkeypatch):
    for name in ("project", "work", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/cases.yaml").write_text("[one, two]")
    source = tmp_path / "project/plan.yaml"
    source.write_text(
        textwrap.dedent("""
        target:
          pipeline: app:build
          args: {api_key: "${KEY}", password: written-out, pin: "${PIN}", top_k: 1,
                 token: "${UNSET:-written-out}", users: {sk-proj-Ab3dEf6hIj9kLm2nOp5qRs8t: ann}}
        dependencies:
          db: {upstream: "postgres://app:${KEY}@127.0.0.1:5432/app", env: DB}
        cases: cases.yaml
        load: spike
        steady: [error_rate < 1%]
        faults: [{type: stage_hang, stage: other, start: 5s, duration: 1s}]
        """)
    )
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("KEY", "from-the-environment")
    monkeypatch.setenv("PIN", "1234")
    overrides = overrides_of({"target.args.top_k": 7})
    loaded = load_plan(source, overrides)
    trial_plan = trial_plan_of(Candidate((EMPTY,), 20), QUICK, loaded, [])
    text, needed = minimal_plan(
        as_written(source, overrides), loaded.draft, trial_plan, "small", ""
    )
    assert "from-the-environment" not in text
    assert "written-out" not in text
    assert "Ab3dEf6h" not in text
    assert "# In target, write the secret back in place of '*** 1'" in text
    text = text.replace("*** 1", "sk-proj-Ab3dEf6hIj9kLm2nOp5qRs8t")
    assert needed == ["STAGESTORM_SECRET_1", "UNSET"]

    monkeypatch.chdir(tmp_path / "elsewhere")
    for variable in needed:
        monkeypatch.setenv(variable, "written-out")
    (tmp_path / "elsewhere/small.yaml").write_text(text)
    small = load_plan("small.yaml")
    assert small.plan.target.args == loaded.plan.target.args
    assert small.plan.dependencies == loaded.plan.dependencies
    assert small.draft.search_paths == loaded.draft.search_paths
    assert (small.draft.folder, small.draft.working) == (source.parent, tmp_path / "work")
    assert [fault.type for fault in small.plan.faults] == ["stage_empty"]


def test_a_folder_that_is_gone_is_named():
    with pytest.raises(SetupError, match=r"folders\.plan.*moved-away is not a folder"):
        load_plan(plan(folders={"plan": "moved-away"}))
