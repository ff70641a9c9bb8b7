from dataclasses import replace

import pytest

from stagestorm.cli.flags import PlanFlags
from stagestorm.errors import SetupError
from stagestorm.plan.cases import Case
from stagestorm.plan.loader import load_plan


def cases_of(loaded):
    return [Case.model_validate(case) for case in loaded.draft.cases.raw]


def bomb(shape):
    levels = (f"a{n + 1}: &a{n + 1} " + shape % ", ".join([f"*a{n}"] * 9) for n in range(12))
    return "\n".join(["a0: &a0 {x: 1}", *levels]).encode()


UNREADABLE = [
    (b"# nothing\n", "is empty"),
    (b"just words", "is not a plan"),
    (b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
    (b"a:\n\tb: 1", ":2: .*not tabs"),
    (b"```yaml\na: 1\n```", "Markdown fence"),
    (b"a:\xc2\xa01\nb: 2", "Line 1 has a no-break space"),
    (b"a: {b: ${C}}", "may need quotes"),
    (b"a: 1\n---\nb: 1", ":2: a second YAML document"),
    (b"a: 1\na: 2", ":2: a: is given twice, here and on line 1"),
    (b"a: !!python/name:os.getcwd x", "has the YAML tag"),
    (b"a: !!bool x", ":1: is not a valid bool"),
    (b"a: !!int ''", ":1: is not a valid int"),
    (b"seed: 0x" + b"f" * 5000, "must be a whole number"),
    (b'a: "\\Uffffffff"', "not valid YAML"),
    (b'a: "\\ud800"', "half of a character"),
    (b"%YAML 1.3\n---\na: 1", "not valid YAML"),
    (b"a: &a [*a]", "holds itself"),
    (b"a: " + b"[" * 70 + b"]" * 70, "nested more than"),
    (bomb("[%s]"), "once aliases are expanded"),
    (bomb("{<<: [%s]}"), "once aliases are expanded"),
]


@pytest.mark.parametrize(("content", "said"), UNREADABLE, ids=[said for _, said in UNREADABLE])
def test_a_file_that_is_no_plan(tmp_path, content, said):
    (path := tmp_path / "plan.yaml").write_bytes(content)
    with pytest.raises(SetupError, match=said):
        load_plan(path)


@pytest.mark.parametrize("name", ["absent.yaml", "x" * 500, "x" * 500 + "/a"], ids=len)
def test_a_file_that_is_not_there(name):
    with pytest.raises(SetupError, match="There is no plan file"):
        load_plan(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows(load, tmp_path, encoding):
    plan, path = load("cases: [café]").plan, tmp_path / "plan.yaml"
    path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert load_plan(path).plan == plan


def test_inputs_arrive_as_they_were_written(load):
    cases = cases_of(load('cases: [no, 2024-01-02, 12:30, 007, 7, "\\ud83d\\ude00"]'))
    assert [case.input for case in cases] == ["no", "2024-01-02", "12:30", "007", 7, "😀"]


def test_merge_keys(load):
    cases = cases_of(load("cases: [&one {input: a, weight: 2}, {<<: *one, input: b}]"))
    assert [(case.input, case.weight) for case in cases] == [("a", 2), ("b", 2)]


@pytest.mark.parametrize(
    ("written", "value"),
    [("${K}", 3), ("'${K}'", "3"), ("a${K}", "a3"), ("${UNSET:-x}", "x"), ("$${K}", "${K}")],
)
def test_variables_are_filled_and_survive_saving(load, monkeypatch, tmp_path, written, value):
    monkeypatch.setenv("K", "3")
    loaded = load(f"cases:\n- input: {written}")
    assert cases_of(loaded)[0].input == value
    loaded.draft.save(tmp_path / "saved.yaml")
    assert load_plan("saved.yaml").plan == loaded.plan


@pytest.mark.parametrize(
    ("written", "said"),
    [("${UNSET}", "UNSET is not set"), ("${A:-${B}}", "cannot hold a variable")],
)
def test_a_variable_that_cannot_be_filled(problems, written, said):
    [problem] = problems(f"seed: {written}")
    assert said in problem


def test_set(load):
    loaded = load(
        "cases: [{input: a, expect: {answer.text: old}}]",
        "target.args.top_k=3",
        "load.phases.calm.duration=2s",
        "cases[0].expect.answer.text=new",
    )
    plan = loaded.plan
    assert (plan.target.args, plan.load.phases[0].duration_s) == ({"top_k": 3}, 2)
    assert loaded.draft.cases.raw[0]["expect"] == {"answer.text": "new"}


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("seed", "Write key.path=value"),
        ("target.actors=many", "must be a whole number"),
        ("target.actor=1", "Did you mean 'actors'?"),
        ("load.phases.clam.rate=1/s", "Did you mean 'calm'?"),
        ("target.function.x=1", "is a single value"),
    ],
)
def test_a_bad_set_is_blamed_on_the_option(problems, setting, said):
    [problem] = problems("", setting)
    assert problem.startswith("--set: ")
    assert said in problem


@pytest.mark.parametrize(
    ("given", "blamed"),
    [
        ({"base": "fast"}, ["--base"]),
        ({"duration": "long"}, ["--duration"]),
        ({"load": "spoke"}, ["--load"]),
        ({"cases": "absent.csv"}, ["--cases"]),
        ({"base": "5/s", "settings": ["load.base=fast"]}, ["--set"]),
        ({"base": "fast", "settings": ["seed=x"]}, ["--base", "--set"]),
    ],
)
def test_a_bad_value_is_blamed_on_the_flag_that_gave_it(given, blamed):
    flags = replace(PlanFlags(None, "app:answer", None, None, None, None, None, None), **given)
    with pytest.raises(SetupError) as refusal:
        load_plan(*flags.sources([]), flags.overrides())
    assert sorted(problem.file for problem in refusal.value.problems) == blamed
