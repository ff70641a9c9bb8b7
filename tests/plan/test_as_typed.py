"""A check means what was typed, wherever it was typed, and in the saved plan too."""

import json
from pathlib import Path

import pytest

from stagestorm.errors import SetupError
from stagestorm.plan.cases import Case
from stagestorm.plan.loader import load_plan

PIPELINE = "\ntarget: {pipeline: 'app:build'}"
SPELLINGS = [
    *("19.90", "True", "FALSE", "007", "1e3", "1_000", "0x1F", "0o17", "null", "Null", "~", "+5"),
    *(".5", "5.", "-0", ".inf", "2024-01-02", "12:30", "42", "true"),
]


def first_case(loaded):
    """As an actor gets it."""
    return Case.model_validate(json.loads(json.dumps(loaded.draft.cases.raw[0])))


def and_saved(loaded):
    loaded.draft.save(Path("saved.yaml"))
    return [loaded, load_plan("saved.yaml")]


def block(lines):
    indented = lines.replace("\n", "\n      ")
    return f"cases:\n- input: q\n  expect:\n    text:\n      {indented}"


def assert_means(loaded, right, wrong):
    for each in and_saved(loaded):
        (check,) = first_case(each).expect.values()
        holds = check.for_request(7).holds
        assert [value for value in right if not holds(value)] == []
        assert [value for value in wrong if holds(value)] == []


@pytest.mark.parametrize("typed", SPELLINGS)
def test_an_operand_keeps_its_text(load, typed):
    others = "19.95 31 1000.0 15 0.25 Inf False None"
    assert_means(load(block(f"contains: {typed}")), [f"a {typed}.", [typed]], [others])
    assert_means(load(block(f"not_contains: [x, {typed}]")), [others], [f"a {typed}.", [typed]])


def in_file(name, text):
    def load_it(load):
        Path(name).write_text(text)
        return load(f"cases: {name}")

    return load_it


@pytest.mark.parametrize(
    "load_it",
    [
        in_file("c.yaml", "- {input: q, expect: {text: {contains: 19.90}}}"),
        in_file("c.yaml", "cases: [{input: q, expect: {text: {contains: [19.90]}}}]"),
        in_file("c.json", '[{"input": "q", "expect": {"text": {"contains": 19.90}}}]'),
        in_file("c.jsonl", '{"input": "q", "expect.text.contains": 19.90}'),
        in_file("c.csv", "input,expect.text.contains\nq,19.90"),
        in_file("c.csv", "input,expect.text\nq,{contains: 19.90}"),
        lambda load: load("cases: [{input: q}]", "cases[0].expect.text.contains=19.90"),
        lambda load: load("", "cases=[{input: q, expect: {text: {contains: 19.90}}}]"),
        lambda load: load(
            "cases: [{input: q, metadata: {a: &a 19.90}, expect: {t: {contains: *a}}}]"
        ),
    ],
)
def test_wherever_a_check_is_written(load, load_it):
    assert_means(load_it(load), ["$19.90", [19.9]], ["$19.95", "19.9", [19.95]])


def test_a_cell_rules_out_its_text_and_no_other(load):
    loaded = in_file("c.csv", "input,expect.text.not_contains\nq,19.90")(load)
    assert_means(loaded, ["$19.95"], ["$19.90", [19.9]])


def test_turns_and_degraded_when_keep_their_text(load):
    text = "cases: [{turns: [{input: a, expect_degraded: {t: {contains: 1.10}}}, b]}]\n"
    text += "target: {function: 'app:answer', degraded_when: {t: {contains: 1.10}}}"
    for each in and_saved(load(text)):
        for checks in (first_case(each).turns[0].expect_degraded, each.plan.target.degraded_when):
            assert [checks["t"].holds(answer) for answer in ("v1.10", "v1.12")] == [True, False]
    assert "contains: 1.10\n" in Path("saved.yaml").read_text()


@pytest.mark.parametrize(
    ("lines", "right", "wrong"),
    [
        ("19.90", [19.9, "19.90"], ["19.9", 19.95]),
        ("True", [True, "True"], [1, "true"]),
        ("1", [1], ["1", True]),
        ("one_of: [1e3, 0x1F]", [1000, "1e3", 31, "0x1F"], ["1000"]),
        ("one_of: [200,404]", [200, 404], [500]),
        ("equals: {price: 19.90}", [{"price": 19.9}, {"price": "19.90"}], [{"price": "19.9"}]),
        ("{gte: 0.50, not_empty: True}", [0.5], [0.4]),
        ("length: {equals: 0x2}", ["ab"], ["a"]),
        ("regex: 1.10", ["1.10"], ["1.12"]),
        ("not_contains: True", ["no", [False]], ["is True", {"a": [True]}]),
        ("not_contains: 1.50", [[2.5]], [[2.5, 1.5]]),
        ("contains: [1.50, 'n{request_id}']", ["1.50 n7", [1.5, "n7"]], ["1.55 n7"]),
        ("not_contains: |\n  so sorry", ["fine"], ["so sorry, no"]),
        ("regex: >\n  ^a\n  b$", ["a b"], ["ab"]),
        ("contains: |+\n  a", ["a\n"], ["a"]),
        ("equals: |\n  a\n  b", ["a\nb", "a\nb\n"], ["a b"]),
        (
            "not_contains:\n- Error: timeout\n- x",
            ["ok"],
            ["Error: timeout!", [{"Error": "timeout"}]],
        ),
        ('not_contains: {"ok":false}', ["ok"], ['x {"ok":false}', [{"ok": False}]]),
        ("not_contains:\n- Note:\n- [REDACTED]", ["ok"], ["Note: a", "a [REDACTED] b"]),
        ("contains: [{id: 1}]", [[{"id": 1}]], [[{"id": 2}]]),
        ("contains: refund  # a comment", ["a refund"], ["no"]),
        ("contains: # all of them\n- refund", ["a refund"], ["no"]),
        ("equals: refund # a comment", ["refund"], ["no"]),
        ("contains: ['[1]', 2]", ["[1] 2"], ["1 2"]),
        ("contains:\n- [1]", ["see [1]"], ["1"]),
        ("contains: [404]", ["a 404", [404]], ["40"]),
        (r'contains: "a\tbc\n\tde \x09fg\x0dhi"', ["a\tbc\n\tde \tfg\rhi"], ["a"]),
        ("contains: refund  #comment", ["a refund"], ["no"]),
        ("contains: refund  # 5 days", ["a refund"], ["no"]),
        ("contains: 'Order #12' #comment", ["Order #12"], ["Order #13"]),
        ("contains: C#", ["C#"], ["C"]),
        ("gte: 3 #three", [3], [2]),
        (r'regex: "\\bno\\b\n"', ["no\n"], ["nor\n"]),
        (r'not_contains: "\x08\u2028\x85"', ["a"], ["\b\u2028\x85"]),
    ],
)
def test_what_a_line_means(load, lines, right, wrong):
    assert_means(load(block(lines)), right, wrong)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (block("contains: Order #1234 has shipped"), "Write 'Order #1234 has shipped'"),
        (block("contains: Order # 1234"), "cut short at the #"),
        (block("contains: press the # key"), "Write 'press the # key'"),
        (block("contains: then press #"), "Write 'then press #'"),
        (block("regex: ^Item # [0-9]+"), "Write '^Item # [0-9]+'"),
        (block("contains:\n- a\n- the # of items"), "two spaces before the #"),
        (block("contains: [1]"), "Write '[1]' in quotes for the citation, or 1 with"),
        (block("not_contains: [12]"), "Write '[12]' in quotes"),
        (block(r'not_contains: "2 \times 3"'), r"has \t in double quotes"),
        (block(r'not_contains: "\end{align}"'), r"has \e in double quotes"),
        (block("contains: 5 #1"), "cut short at the #"),
        (block("not_contains:\n- a\n- #urgent"), "Write '#urgent'"),
        (block("equals: #fff"), "Write '#fff'"),
        ("cases:\n- Where is order #12?", "Write 'Where is order #12?'"),
        ("cases:\n- input: #general", "Write '#general'"),
        ("cases:\n- input:\n    q: order #12", "Write 'order #12'"),
        (block(r'regex: "\bsorry\b"'), "single quotes"),
        (block(r'regex: "a\x2eb"'), r"has \x2e in double quotes"),
        (block(r'regex: "\d+"'), "single quotes"),
        (block(r'not_contains: "\frac"'), r"has \f in double quotes"),
        (block(r'not_contains: "C:\temp"'), r"has \t in double quotes"),
        (block("{contains: Hello, world}"), "'world' in braces"),
        (block("not_contains: {name}"), "'name' in braces"),
        ("cases: [{input: q, expect: {text: Yes, sir}}]", "'sir' in braces"),
        (block("contains: [$1,299]"), "has $1,299, which YAML splits"),
        (block("not_contains: [100,000]"), "has 100,000, which YAML splits"),
        ("cases: [Is it 1,299 euros]", "which YAML splits"),
        (block("not_contains: &lt;b&gt; bold"), "as an anchor"),
        (block("not_contains: {regex: a}"), "not the check 'regex'"),
        ("cases: [1.10]", "Write '1.10' in quotes to send the text, or 1.1"),
        ("cases: [{turns: [{input: True}, a]}]", "or true to send the value"),
        ("cases: [true]" + PIPELINE, "input is text"),
    ],
)
def test_what_yaml_would_change_is_refused_with_the_fix(problems, text, said):
    found = problems(text)
    assert any(said in problem for problem in found), found
    assert all(problem.startswith("plan.yaml:") for problem in found)


@pytest.mark.parametrize(
    ("load_it", "said"),
    [
        (in_file("c.yaml", "- a\n- Order #12"), "c.yaml:2: 'input' is cut short"),
        (in_file("c.jsonl", r'{"input": "q", "expect.t.regex": "\bno"}'), "a backspace"),
        (in_file("c.csv", 'input,expect.t\nq,"{contains: a, b}"'), "'b' in braces"),
        (lambda load: load("cases: [{input: a}]", "cases.0.input=the # key"), "'the # key'"),
    ],
)
def test_outside_the_plan_too(load, load_it, said):
    with pytest.raises(SetupError, match=said):
        load_it(load)


def test_an_input_that_can_only_be_text_is_sent_as_typed(load):
    text = "cases: [{turns: [1.10, {input: True}], messages: [{role: user, content: 1e3}]}]"
    for each in and_saved(load(text + PIPELINE)):
        case = first_case(each)
        assert [turn.input for turn in case.script] == ["1.10", "True"]
        assert case.messages[0].content == "1e3"


def test_settings_and_structured_inputs_keep_their_types(load):
    loaded = load("seed: 0x10 #note\ncases: [{input: {p: 0.50}, metadata: {on: True}}]")
    case = first_case(loaded)
    assert (loaded.plan.seed, case.input, case.metadata) == (16, {"p": 0.5}, {"on": True})


def test_a_setting_may_start_with_a_hash(load):
    assert first_case(load("cases: [{input: a}]", "cases.0.input=#1")).input == "#1"
