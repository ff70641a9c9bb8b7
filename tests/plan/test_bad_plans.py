import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagestorm.errors import SetupError
from stagestorm.plan.loader import load_plan


def fault(fields):
    return f"faults: [{{name: down, {fields}}}]"


def check(text):
    return f"cases: [{{input: a, expect: {text}}}]"


DOWN = "type: disconnect, dependency: db"
WHEN = "start: 1s, duration: 1s"
OPENAI = "\ntarget: {openai: {simulate: openai}}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sead: 1", "sead: unknown key. Did you mean 'seed'?"),
        ("'[key]': 1", "unknown key"),
        ("seed: true", "must be a number, not true"),
        ("seed: [1]", "must be a whole number, not a list"),
        ("name: ''", "is empty"),
        ("faults:", "has no value"),
        ("target: {}", "exactly one of pipeline, function"),
        ("target: {function: app.answer}", "Write module:name"),
        ("load: {phases: [{rate: 2x, duration: 1s}]}", "load.base, which is not set"),
        ("load: {base: null, phases: [{rate: 2x, duration: 1s}]}", "load.base, which is not set"),
        ("load: {profile: 5}", "unknown profile '5'"),
        ("load: {phases: [{rate: 0/s, duration: 1s}]}", "no request is scheduled"),
        ("load: {phases: [{rate: 9999999/s, duration: 1s}]}", "above the limit"),
        ("expect: p95 < 1s", "Start each item with '- '"),
        ("expect: [p95 < 1s during clam]", "unknown window 'clam'. Did you mean 'calm'?"),
        ("expect: [eror_rate < 1%]", "Did you mean 'error_rate'?"),
        ("expect: [p95(tag=gold) < 1s]", "unknown tag 'gold'"),
        ("expect: [p95(stage=a) < 1s]", "only a pipeline target has stages"),
        ("expect: [p95 < 300]", "has no unit"),
        ("expect: [wrong < 0]", "Write wrong == 0"),
        ("expect: [recovery < 1s after calm]", "measured after a fault"),
        (fault(f"type: disconect, dependency: db, {WHEN}"), "Did you mean 'disconnect'?"),
        (fault(f"typ: disconnect, dependency: db, {WHEN}"), "Did you mean 'type'?"),
        (fault(f"type: flood, dependency: db, {WHEN}"), "Choose from: latency"),
        (fault(f"type: timeout, dependency: dbb, {WHEN}"), "Did you mean 'db'?"),
        (fault(f"{DOWN}, start: 10s, duration: 1s"), "starts at 10s, but the load ends at 10s"),
        (fault(f"{DOWN}, start: 9s, duration: 2s"), "ends at 11s"),
        (f"faults: [{{name: calm, {DOWN}, {WHEN}}}]", "another phase or fault is named"),
        ("dependencies: {a: {service: b, env: A}}", "unknown service 'b'"),
        ("dependencies: {a: {upstream: 8080, env: A}}", "Write 127.0.0.1:8080"),
        ("metrics: {'a b': 'c:d'}", "metrics.a b: 'a b' is not a name"),
        ("cases: [null]", "has no value"),
        ("cases: [{input: Hi, there}]", "holds a comma"),
        ("cases: [[a]]\ntarget: {pipeline: 'a:b'}", "a pipeline's input is text"),
        (check("{contains: a}"), "where a path belongs"),
        (check("{x: {not_contains: }}"), "has no value"),
        (check("{x: {contains: ''}}"), "would check nothing"),
        (check("{x: {not_contains: {regex: a}}}"), "not the check 'regex'"),
        (check("{x: {not_contains: [a, {one_of: [b]}]}}"), "not the check 'one_of'"),
        (check("{$: {not_empty: true}}") + "\ntarget: {pipeline: 'a:b'}", "such as STAGE.text"),
        (check("{$: {length: {lt: 9}}}") + OPENAI, "such as text"),
        ("cases: [[{input: a, expect: b}]]", "a list of cases inside the list"),
        ("cases: [plan.yaml]", "Write cases: plan.yaml"),
        (check("{x: {regex: ''}}"), "would check nothing"),
        (check("{x: {one_of: []}}"), "is empty"),
        (check("{x: {regex: 'a{99999999999999}'}}"), "not a regular expression"),
        (check("{x: {contain: a, contains: b}}"), "'contains', which is given already"),
    ],
)
def test_one_mistake_is_one_placed_problem(problems, text, said):
    [problem] = problems(text)
    assert problem.startswith("plan.yaml:1: ")
    assert said in problem


def test_every_problem_is_reported_at_once_in_the_order_of_the_file(problems):
    found = problems(
        "target:\n"
        "  function: app:answer\n"
        "  timout: 5\n"
        "faults:\n"
        "  - type: latancy\n"
        "    dependency: db\n"
        "    start: soon\n"
        "    duration: 1s\n"
        "    delay: 1s\n"
        "expect:\n"
        "  - p95 < 1s during peak\n"
    )
    assert [problem.split(": ")[:2] for problem in found] == [
        ["plan.yaml:3", "target.timout"],
        ["plan.yaml:3", "target.timeout"],
        ["plan.yaml:5", "faults[0].type"],
        ["plan.yaml:7", "faults[0].start"],
        ["plan.yaml:11", "expect[0]"],
    ]


VALID = {
    "seed": 1,
    "target": {"pipeline": "a:b", "args": {"k": 1}, "degraded_when": {"a.b": 1}},
    "services": {"s": {"command": "run {port}", "ready": "/", "env": {"A": 1}}},
    "dependencies": {
        "db": {"service": "s", "env": "DB"},
        "llm": {"simulate": {"api": "openai"}, "env": {"LLM": "{url}"}},
        "kv": {"upstream": "localhost:1", "env": "KV"},
    },
    "cases": [{"input": "a", "tags": ["t"], "expect": {"a.b": {"length": {"gt": 1}}}}],
    "load": {"base": "5/s", "phases": [{"name": "p", "rate": "1x", "to": "2x", "duration": "9s"}]},
    "faults": [
        {"type": "latency", "dependency": "db", "delay": "1s", "start": "1s", "duration": "1s"}
    ],
    "metrics": {"m": "a:m"},
    "expect": ["p95(tag=t) < 1s during p", "recovery < 1s after latency"],
}
WORDS = st.sampled_from(
    ["", "type", "typ", "name", "[key]", "rate", "1s", "2x", "db", "${NO}", "$"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)


def places(holder):
    for step in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, step
        if isinstance(holder[step], dict | list):
            yield from places(holder[step])


def test_the_plan_to_mutate_is_valid():
    assert load_plan(VALID).outline.scheduled == 68


@settings(max_examples=300)
@given(st.data())
def test_no_mutation_raises_anything_but_setup_error(data):
    plan = copy.deepcopy(VALID)
    for _ in range(data.draw(st.integers(1, 3))):
        everywhere = list(places(plan))
        holder, step = everywhere[data.draw(st.integers(0, len(everywhere) - 1))]
        if isinstance(holder, dict) and data.draw(st.booleans()):
            holder[data.draw(WORDS | st.just(step[1:]))] = holder.pop(step)
        else:
            holder[step] = data.draw(VALUES)
    try:
        said = load_plan(plan).warnings
    except SetupError as error:
        said = list(error.problems) or None
    assert isinstance(said, list), "it was refused with no reason"
