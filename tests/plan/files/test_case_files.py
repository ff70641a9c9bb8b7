import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagestorm.errors import SetupError
from stagestorm.plan.cases import Case
from stagestorm.plan.files import cases as case_files
from stagestorm.plan.files.cases import read_cases

CASES = [{"input": "a", "expect": {"r.route": "x"}}, {"input": "b", "metadata": {"tier": "gold"}}]
FLAT = '{"input": "a", "expect.r.route": "x"}\n\n{"Input": "b", "tier": "gold", "weight": null}\n'


def table(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("suffix", "text", "lines"),
    [
        (".jsonl", "\n".join(map(json.dumps, CASES)), [1, 2]),
        (".jsonl", FLAT, [1, 3]),
        (".txt", FLAT, [1, 3]),
        (".JSON", json.dumps(CASES, indent=1), [2, 8]),
        (".json", json.dumps({"cases": CASES}, indent=1), [3, 9]),
        (".json", json.dumps(CASES), [1, 1]),
        (".yaml", f"cases:\n- {CASES[0]}\n- {CASES[1]}", [2, 3]),
        (".yml", f"- {CASES[0]}\n\n- {CASES[1]}", [1, 3]),
        (".tsv", "input\texpect.r.route\ttier\na\tx\n\nb\t\tgold\n", [2, 4]),
        (".txt", "Title\ninput\texpect.r.route\ttier\na\tx\t\nb\t\tgold\n", [3, 4]),
    ],
)
def test_every_format_gives_the_same_cases_and_their_lines(write, suffix, text, lines):
    document = read_cases(write(text, suffix))
    assert document.data == CASES
    assert [document.lines[0,], document.lines[1,]] == lines


def test_a_table_is_the_same_however_it_was_saved(write, saved):
    text = "input|expect.top_doc.id|weight|tag|outcome|zip_code|top_p\n"
    text += "Café|d1|1.5|a b||02134|0.25\n007||2||Blocked|90210|1\n"
    assert read_cases(write(saved(text))).data == [
        {
            "input": "Café",
            "expect": {"top_doc.id": "d1"},
            "weight": 1.5,
            "tags": ["a", "b"],
            "metadata": {"zip_code": "02134", "top_p": 0.25},
        },
        {
            "input": "007",
            "weight": 2,
            "outcome": "blocked",
            "metadata": {"zip_code": "90210", "top_p": 1},
        },
    ]


def test_a_table_can_hold_a_conversation(write):
    text = table(["Turns", "Consistent", "Extensions"], ["[Hi, {input: Bye}]", "Yes", "{a: 1}"])
    assert read_cases(write(text)).data == [
        {"turns": ["Hi", {"input": "Bye"}], "consistent": True, "extensions": {"a": 1}}
    ]


def test_plain_text_is_an_input_a_line(write):
    document = read_cases(write('42\n\nHello, "you"\n# not a comment\n', ".txt"))
    assert [case["input"] for case in document.data] == ["42", 'Hello, "you"', "# not a comment"]


@pytest.mark.parametrize(
    ("header", "cell", "right", "wrong"),
    [
        ("expect.a", "42", [42, 42.0, "42"], [43, "042"]),
        ("expect.a", "007", ["007"], [7, "7"]),
        ("expect.a", "0,5", [0.5, "0.5", "0,5"], [5]),
        ("expect.a", "TRUE", [True, "TRUE"], [1, False]),
        ("expect.a", "[1, 2]", [[1, 2], "[1, 2]"], [1]),
        ("expect.a", "{request_id}", ["{request_id}"], [""]),
        ("expect.a", "{contains: refund}", ["a refund"], ["no"]),
        ("expect.a.contains", "[1]", ["see [1]"], ["see 1"]),
        ("expect.a.contains", '["x", "y"]', ["x y"], ["x"]),
        ("expect.a.Not Contains", "42", ["41", [41]], ["a 42", [42], ["42"]]),
        ("expect.a.one_of", "x | 2", ["x", 2, "2"], ["x | 2"]),
        ("expect.a.regex", r"^\d{2}$", ["12"], ["123"]),
        ("expect.a.gte", "1.5", [2], [1]),
        ("expect.a.length", "2", ["ab"], ["a"]),
        ("expect.a.length.lt", "2", ["a"], ["ab"]),
        ("expect.a.not_empty", "yes", ["a"], [""]),
        ("expect", "42", [42, "42"], [4]),
        ("expect", "{contains: x}", ["xy"], ["y"]),
    ],
)
def test_what_a_cell_checks(write, header, cell, right, wrong):
    (case,) = read_cases(write(table(["input", header], ["q", cell]))).data
    (check,) = Case.model_validate(case).expect.values()
    assert all(map(check.holds, right))
    assert not any(map(check.holds, wrong))


@pytest.mark.parametrize(
    ("header", "path"),
    [
        ("Expect.Router.Route", "router.route"),
        ("EXPECT . ROUTER . TOP K", "router.top_k"),
        ("Expect.Answer.userId", "answer.userId"),
        ("expect.Router.Route", "Router.Route"),
        ("Expect.$.Page Size.length", "$.Page Size.length"),
    ],
)
def test_the_letter_case_of_a_path(write, header, path):
    document = read_cases(write(f"input,{header}\nq,x\n"))
    assert document.data[0]["expect"] == {path: "x"}
    assert bool(document.notes) == (not header.startswith("expect"))


def test_columns_for_one_path_add_up(write):
    text = "input,expect.a,expect.a.length.gt,expect.a.length.lt,Expect Degraded.a\nq,xy,1,3,z\n"
    (case,) = read_cases(write(text)).data
    assert case["expect"] == {"a": {"equals": "xy", "length": {"gt": 1, "lt": 3}}}
    assert case["expect_degraded"] == {"a": "z"}


@pytest.mark.parametrize(
    "name",
    [
        *("expected.text", "expcet.text", "expect_text", "Expected Output", "expect:text", "exp.a"),
        *("expect_degarded.a", "answer.text", "answer", "ground_truth", "contains", "wieght"),
        *("must_contain", "MUST NOT CONTAIN", "shouldInclude", "mustinclude", "expected_answer"),
        *("answer_contains", "forbidden_words", "keywords", "final_answer", "answer2", "gt_route"),
        *("reference_text", "required_terms", "true_label", "rubric", "excludes", "gold_sql"),
        *("starts_with", "answer_text", "answer_key", "never_say", "blacklist", "excluded_terms"),
        *("allowed_values", "gold_standard", "pass_if", "words_to_avoid", "search_must_find"),
    ],
)
def test_a_near_miss_never_becomes_metadata(write, problems, name):
    record = json.dumps({"input": "q", name: "x"})
    for path in (write(f"input,{name}\nq,x\n"), write(record, ".jsonl")):
        (problem,) = problems(read_cases, path)
        assert problem.line == 1
        assert "name it metadata." in problem.message
    assert read_cases(write(f"input,metadata.{name}\nq,x\n")).data[0]["metadata"]


def test_other_columns_are_metadata(write):
    names = ["target_language", "response_format", "max_results", "previous_answer", "check_in"]
    names += ["container", "reference_id", "gold_member", "id", "2024"]
    names += ["search_results", "retrieved_results", "user_response", "file_pattern", "valid_from"]
    (case,) = read_cases(write(table(["input", *names], "q" + "x" * len(names)))).data
    assert list(case["metadata"]) == names


def test_what_is_skipped_or_not_checked_is_noted(write):
    document = read_cases(write("My cases\ninput,height\na\ninput,height\nb,2\n"))
    assert document.notes == [
        "Text above the header was skipped: line 1.",
        "The header is repeated, and was skipped: line 4.",
        "Cells missing from the end of a row were taken as blank: line 3.",
        "Passed as metadata, and not checked: height.",
    ]


@pytest.mark.parametrize(
    ("suffix", "text", "line", "said"),
    [
        (".csv", "prompt,tier\na,b\n", 1, "no column named input"),
        (".csv", "input,tier\n", None, "no cases"),
        (".csv", 'input,tier\n"a\nb",c\nd,e,f\n', 4, "more cells"),
        (".csv", 'input,tier\na,b\n"c,d\ne,f\n', 3, "not closed"),
        (".csv", "input,tier\n,b\n", 2, "no input"),
        (".csv", "input,\na,b\n", 2, "no name"),
        (".csv", "input,Tier,tier\na,b,c\n", 1, "same column"),
        (".csv", "input,weight\na,1\nTotal,1\n", 3, "a total"),
        (".csv", "input;expect.a\nq;1,234\n", 2, "could be 1234 or 1.234"),
        (".csv", "input;expect.a.not_contains\nq;[a, b]\n", 2, "a list or text"),
        (".csv", "input,expect.a\nq,{contains: x\n", 2, "not valid YAML"),
        (".jsonl", '{"input": "a"}\n{"input": \n', 2, "not valid JSON"),
        (".jsonl", '{"input": "a", "expect": 1, "expect": 2}', 1, "given twice"),
        (".jsonl", '{"input": "a", "expect": {"b": 1}, "expect.b": 2}', 1, "already set"),
        (".jsonl", '{"input": "\\ud800"}', 1, "half of a character"),
        (".json", '[{"input": "a"},\n{"input": "b"}', 2, "cut short"),
        (".json", '{"cases": ["a"],\n"expect": 1}', 2, "after its list"),
        pytest.param(".json", "[" * 100 + "]" * 100, 1, "nested", id="deep"),
        pytest.param(".json", "[" * 100_000, 1, "nested", id="deeper"),
        (".yaml", "cases: [a]\nexpect: 1\n", 2, "beside 'cases'"),
        (".yaml", "input: a\n", 1, "not a list"),
        (".xlsx", "PK\x03\x04", None, "as CSV"),
        (".doc", "a", None, "does not tell its format"),
    ],
)
def test_refuses(write, problems, suffix, text, line, said):
    (problem,) = problems(read_cases, write(text, suffix))
    assert said in problem.message
    assert problem.line == line


def test_lists_twenty_problems_and_counts_the_rest(write, problems):
    found = problems(read_cases, write("input,weight\n" + "q,heavy\n" * 25))
    assert [problem.line for problem in found] == [*range(2, 22), None]
    assert found[-1].message == "has 5 more problems."


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_LINES"])
def test_limits(write, problems, monkeypatch, limit):
    monkeypatch.setattr(case_files, limit, 2)
    assert "limit" in problems(read_cases, write("input\na\nb\n"))[0].message


def test_a_long_prompt_fits_in_a_cell(write):
    assert len(read_cases(write(f"input\n{'a' * 200_000}\n")).data[0]["input"]) == 200_000


INPUTS = st.text("a0é😀 \n\t,;|\"'{}\u2028", min_size=1).map(str.strip).filter(bool)


@given(st.lists(INPUTS, min_size=1), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16"]))
def test_any_input_survives_a_table_and_json_lines(write, inputs, separator, encoding):
    text = table(["input", "tier"], *([item, "x"] for item in inputs), delimiter=separator)
    lines = "\n".join(json.dumps({"input": item}, ensure_ascii=False) for item in inputs)
    for path in (write(text.encode(encoding)), write(lines.encode(encoding), ".jsonl")):
        assert [case["input"] for case in read_cases(path).data] == inputs


PIECES = ['"input"', "input", "expect", "weight", "metadata", "length", *'.,;"{}[]:\n\n 1$']


@given(st.sampled_from(["", "input,", '{"input":']), st.lists(st.sampled_from(PIECES)))
def test_nonsense_is_read_or_refused(write, start, pieces):
    for suffix in (".csv", ".json", ".txt", ".yaml"):
        with suppress(SetupError):
            assert read_cases(write(start + "".join(pieces), suffix)).data


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "- ${HOME}\n- {input: b, expect: {text: {not_contains: [c, '${CANARY}']}}}"),
        ("a.csv", "input,expect.text.not_contains\n${HOME},${CANARY}"),
        ("b.csv", "input,expect.text.regex\n${HOME},(?s)\\A(?!.*${CANARY})"),
    ],
)
def test_a_variable_stays_text_and_so_cannot_be_ruled_out(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=rf"{name}:2: rules out \$.CANARY"):
        read_cases(path)
    path.write_text(text.replace("${CANARY}", "tweet"))
    assert Case.model_validate(read_cases(path).data[0]).input == "${HOME}"
