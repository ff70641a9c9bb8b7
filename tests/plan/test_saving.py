"""A plan is saved with its variables unfilled."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from stagestorm.plan.loader import load_plan
from stagestorm.record.manifest import Manifest
from stagestorm.search.compare.caveats import plan_warnings
from stagestorm.search.trial_plan import retimed_fault

VARIABLES = {
    "ODD": "x9Kq2mZp71",
    "ES_PW": "swordfish",
    "MODEL": "gpt-4o-mini",
    "STAGE": "production",
    "PORT": "54321",
    "RATE": "37/s",
    "LAG": "731ms",
}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


def saved(loaded):
    loaded.draft.save(Path("saved.yaml"))
    return Path("saved.yaml").read_text()


PLAN = """
target:
  function: a:b
  args: {odd: "${ODD}", model: "${MODEL}", text: "${PORT}",
         login: [me, "${ES_PW}"], keep: "$${ODD}"}
dependencies:
  db: {upstream: "postgres://me:${ES_PW}@localhost:${PORT}/${STAGE}?sslpassword=${ODD}", env: DB}
load: spike
random_faults: {every: 20s, duration: 2s, menu: [{type: latency, dependency: db, delay: "${LAG}"}]}
"""


def test_no_value_of_a_variable_is_saved_and_the_saved_plan_is_the_same_plan(load):
    loaded = load(PLAN, "target.args.port=${PORT}", "load.phases.0.rate=${RATE}")
    text = saved(loaded)
    assert [value for value in [*VARIABLES.values(), "***"] if value in text] == []
    assert load_plan("saved.yaml").plan == loaded.plan
    assert (loaded.plan.target.args["port"], loaded.plan.target.args["text"]) == (54321, "54321")
    assert loaded.draft.secrets.mask(" ".join(VARIABLES.values())) == (
        "*** *** gpt-4o-mini production 54321 37/s 731ms"
    )


def test_variables_stay_in_a_mapping_and_in_what_capacity_derives_from_it(load):
    fault = {"name": "lag", "type": "latency", "dependency": "db", "delay": "${LAG}"}
    plan = load().draft.document.data | {"faults": [fault | {"during": "calm"}]}
    loaded = load_plan(plan)
    assert "delay: ${LAG}" in saved(loaded)
    assert retimed_fault(loaded, "lag", 0, 1)["delay"] == "${LAG}"


@pytest.mark.parametrize(
    ("key", "written", "kept"),
    [
        ("model", "${UNSET:-gpt-4o}", "${UNSET:-gpt-4o}"),
        ("password", "${UNSET:-abc}", "${UNSET}"),
        ("odd", "${ES_PW:-open sesame}", "${ES_PW}"),
        ("odd", "${UNSET:-k7Hs93jdPq}", "${UNSET}"),
        ("url", "redis://:${UNSET:-letmein}@a:${PORT:-6379}", "redis://:${UNSET}@a:${PORT:-6379}"),
        ("url", "redis://:letmein@a:${PORT}", "redis://:***@a:${PORT}"),
        ("conn", "Uid=sa;Pwd={${ES_PW}};", "Uid=sa;Pwd={${ES_PW}};"),
        ("authorization", "Bearer ${ODD}", "Bearer ${ODD}"),
        ("api_key", "k7Hs93jdPq${PORT}", "***${PORT}"),
        ("script", "echo ${1} ${PORT} $${HOME}", "echo ${1} ${PORT} $${HOME}"),
    ],
)
def test_what_is_written_around_a_variable_is_kept_unless_it_is_a_secret(load, key, written, kept):
    text = saved(load(f"target: {{function: 'a:b', args: {{{key}: '{written}'}}}}"))
    assert f'{key}: "{kept}"' in text


def test_a_secret_that_is_a_mappings_key_is_not_saved(load):
    key = "sk-proj-0123456789abcdefghijk"
    loaded = load(f"target: {{function: 'a:b', args: {{tenants: {{{key}: '${{STAGE}}'}}}}}}")
    assert key not in saved(loaded) + str(loaded.draft.fingerprints)


def test_only_its_own_key_says_that_a_variable_names_a_model(load):
    def is_masked(plan):
        return load(plan).draft.secrets.mask("x9Kq2mZp71") == "***"

    assert is_masked("target: {function: 'a:b', args: {model: {login: '${ODD}'}}}")
    assert not is_masked("target: {function: 'a:b', args: {model: ['${ODD}']}}")
    assert not is_masked("cases: [{input: a, expect: {router.route: {equals: '${ODD}'}}}]")


def test_compare_sees_which_variables_differ_and_learns_nothing_of_secrets(load, monkeypatch):
    def run(name, plan=PLAN):
        loaded = load(plan, "load.phases.0.rate=${RATE}")
        (folder := Path(name)).mkdir()
        loaded.draft.save(folder / "plan.yaml")
        manifest = Manifest(plan=loaded.outline, variables=loaded.draft.fingerprints)
        return [SimpleNamespace(folder=folder, manifest=manifest)]

    first = run("first")
    written_out = run("written", PLAN.replace("${MODEL}", "gpt-4o-mini").replace("${LAG}", "731ms"))
    assert [*plan_warnings(first, written_out)] == []
    monkeypatch.setenv("ES_PW", "another-one")
    monkeypatch.setenv("ODD", "a1b2c3d4e5")
    assert run("rotated")[0].manifest.variables == first[0].manifest.variables
    monkeypatch.setenv("MODEL", "gpt-4o")
    monkeypatch.setenv("RATE", "38/s")
    changed = run("changed")
    for before in (first, written_out):
        assert [*plan_warnings(before, changed)] == [
            "The plans of A and B differ in: target.args.model, load.phases[0].rate."
        ]
