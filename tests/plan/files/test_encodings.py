import pytest

from stagestorm.errors import SetupError
from stagestorm.plan.files.cases import read_cases
from stagestorm.plan.files.trace import read_trace
from stagestorm.plan.loader import load_plan
from stagestorm.plan.resolve import parse_override


@pytest.mark.parametrize(
    ("encoding", "question", "word"),
    [
        ("cp1251", "Где мой возврат", "Извините"),
        ("cp1250", "Gdzie jest moja przesyłka z książkami", "Przepraszam, błąd"),
        ("cp1252", "¿Dónde está mi pedido señor?", "información"),
        ("cp1253", "Πού είναι η παραγγελία μου", "συγγνώμη δεν ξέρω"),
        ("cp1254", "Siparişim nerede", "üzgünüm, değil"),
        ("cp1255", "מה המחיר", "סליחה לא יודע"),
        ("cp1256", "أين طلبي الآن", "آسف لا أعرف"),
        ("cp949", "가격이 얼마입니까", "죄송합니다"),
        ("big5hkscs", "價格是多少", "抱歉我不知道"),
        ("cp932", "返金はどこですか", "申し訳ありません"),
        ("gb18030", "我的退款在哪里", "对不起我不知道"),
    ],
)
def test_an_encoding_is_detected_and_the_guess_is_told(write, encoding, question, word):
    text = f"input;expect.text.not_contains\n{question};{word}\n"
    read = read_cases(write(text.encode(encoding)))
    assert read.data == [{"input": question, "expect": {"text": {"not_contains": [word]}}}]
    assert [f"read as {encoding}" in note for note in read.notes] == [True]
    assert read_cases(write(text)).notes == []


def test_the_note_shows_what_the_guess_gives(write):
    (note,) = read_cases(write(("input\n" + "Где мой возврат").encode("cp1251"))).notes
    assert "which gives 'Где'" in note


def test_the_whole_file_is_looked_at(write):
    read = read_cases(write("a" * 300_000 + "\nné\n", ".txt"))
    assert read.data[-1] == {"input": "né"}


def loaded(cases, *settings):
    load = {"phases": [{"rate": "1/s", "duration": "9s"}]}
    plan = {"target": {"function": "app:answer"}, "load": load, "cases": cases}
    return load_plan(plan, list(map(parse_override, settings)))


def test_a_plan_can_name_the_encoding_of_its_cases(write):
    path = str(write("input\nδέμη\n".encode("cp1253")))
    for plan in (
        loaded({"file": path, "encoding": "cp1253"}),
        loaded(path, "cases.encoding=cp1253"),
    ):
        assert (plan.draft.cases.raw, plan.draft.cases.notes) == ([{"input": "δέμη"}], [])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"encoding": "utf-8"}, "is not text in utf-8"),
        ({"encoding": "rot13"}, "cases.encoding: 'rot13' is not an encoding"),
        ({"encodng": "cp1253"}, "Did you mean 'encoding'"),
    ],
)
def test_a_wrong_encoding_is_refused(write, given, said):
    with pytest.raises(SetupError, match=said):
        loaded({"file": str(write("input\nδέμη\n".encode("cp1253"))), **given})


def test_a_trace_takes_an_encoding(write):
    path = write("ώρα\n1s\n3s\n".encode("cp1253"))
    assert list(read_trace(path, "ώρα", encoding="cp1253").offsets_s) == [0, 2]
