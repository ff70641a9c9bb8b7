"""One declaration is enough for a metric to be bounded, summarised, shown and compared."""

import json

import numpy as np
import pytest

from recordings import fault, judged, record, request, verdicts
from stagestorm.errors import SetupError
from stagestorm.judge.grammar import Observable
from stagestorm.judge.measure import Measure, Unmeasured, Why
from stagestorm.judge.metrics import METRICS, NUMBER, Compared, Metric, Reported, built_in, needs_of
from stagestorm.judge.verdict import judge
from stagestorm.record.reader import Recording
from stagestorm.record.rows import Exchange
from stagestorm.report.html import write_report
from stagestorm.report.markdown import markdown
from stagestorm.report.results import PlanResult
from stagestorm.report.tables import windows_table
from stagestorm.report.terminal import summary_text
from stagestorm.search.compare.comparison import compare
from stagestorm.search.compare.digest import RowKey, digest
from stagestorm.search.compare.views import as_json


def tokens_per_answer(requests):
    tokens = requests.ledger.column("output_tokens")[requests.mask]
    if not len(tokens := tokens[~np.isnan(tokens)]):
        raise Unmeasured(Why.NO_TOKEN_COUNT)
    return Measure.exact(float(tokens.mean()), samples=len(tokens))


TOKENS_PER_ANSWER = Metric(
    "tokens_per_answer",
    NUMBER,
    tokens_per_answer,
    needs=Observable.TOKENS,
    reported=Reported("tokens_per_answer", heading="tokens/answer"),
    compared=Compared(min_change=1, large_change=20, by_ratio=True, min_requests=20),
)


@pytest.fixture(autouse=True)
def _declared(monkeypatch):
    monkeypatch.setitem(METRICS, TOKENS_PER_ANSWER.name, TOKENS_PER_ANSWER)


def answers(tokens):
    return [request()._replace(exchange=Exchange(200, output_tokens=int(n))) for n in tokens]


def compared_with(tmp_path, mean_of_b):
    def run(seed, mean):
        (folder := tmp_path / str(seed)).mkdir()
        rows = answers(np.random.default_rng(seed).exponential(mean, 500))
        return digest(Recording.open(record(folder, rows)))

    return compare([run(n, 100) for n in range(3)], [run(n, mean_of_b) for n in range(3, 6)])


def row_of(comparison, metric):
    return next(row for row in comparison.rows if row.key == RowKey(metric))


def test_it_is_bounded(tmp_path):
    expected = {"tokens_per_answer < 50": "pass", "tokens_per_answer < 50 during blip": "fail"}
    rows = answers([30] * 400 + [80] * 200 + [30] * 400)
    summary = judged(tmp_path, rows, expected, faults=[fault("blip", 4, 2)])
    assert expected.items() <= verdicts(summary).items()
    assert needs_of("Tokens_Per_Answer") is Observable.TOKENS


def test_it_is_in_the_summary_and_in_every_view(tmp_path):
    summary = judged(tmp_path, answers([30] * 500 + [50] * 500), faults=[fault("blip", 6, 2)])
    summary.save(tmp_path)
    saved = json.loads((tmp_path / "summary.json").read_text())
    assert (saved["tokens_per_answer"], saved["windows"]["blip"]["tokens_per_answer"]) == (40, 50)
    table = windows_table(summary)
    column = table.columns.index("tokens/answer")
    assert [row[column] for row in table.rows] == ["40", "50", "40"]
    write_report(tmp_path, summary)
    assert "tokens/answer" in (tmp_path / "report.html").read_text()
    assert "tokens/answer" in summary_text(summary)
    assert "tokens/answer" in markdown([PlanResult.judged(tmp_path, summary)])


def test_a_run_without_it_is_inconclusive_and_has_no_column(tmp_path):
    summary = judged(tmp_path, [request()] * 100, ["tokens_per_answer < 50"])
    assert (summary.verdict, summary.as_json()["tokens_per_answer"]) == ("inconclusive", None)
    assert "tokens/answer" not in windows_table(summary).columns


@pytest.mark.parametrize(
    ("mean", "result", "verdict"),
    [(100, "same", "pass"), (150, "worse", "fail"), (60, "better", "pass")],
)
def test_it_is_compared(tmp_path, mean, result, verdict):
    found = compared_with(tmp_path, mean)
    row = row_of(found, "tokens_per_answer")
    assert (row.status, found.verdict) == (result, verdict)
    assert row.low < mean - 100 < row.high
    assert "tokens_per_answer" in {row["metric"] for row in as_json(found)["rows"]}


@pytest.mark.parametrize("name", ["peak_memory", "Peak_Memory", "memory_growth"])
def test_a_bound_on_memory_is_known_as_one_however_it_is_written(name):
    assert needs_of(name) is Observable.MEMORY


def test_one_with_tiny_values_is_compared_too(tmp_path, monkeypatch):
    def cost(requests):
        return tokens_per_answer(requests).divided_by(1e6)

    compared = Compared(min_change=1e-6, large_change=2e-5, by_ratio=True)
    monkeypatch.setitem(METRICS, "cost", Metric("cost", NUMBER, cost, compared=compared))
    assert row_of(compared_with(tmp_path, 150), "cost").status == "worse"


def test_a_first_token_percentile_that_is_not_compared_gets_no_row(tmp_path, monkeypatch):
    monkeypatch.setitem(METRICS, "ttft_p99", built_in("ttft_p99"))
    streamed = request()._replace(exchange=Exchange(200, first_token_ms=5.0))
    run = digest(Recording.open(record(tmp_path, [streamed] * 500)))
    metrics = {row.key.metric for row in compare([run], [run]).rows}
    assert metrics & {"ttft_p95", "ttft_p99"} == {"ttft_p95"}


@pytest.mark.parametrize("read", [judge, digest])
def test_a_run_with_a_metric_of_a_later_release_is_refused(tmp_path, read):
    folder = record(tmp_path, [request()] * 10, ["vibes > 3"], version="9.1")
    with pytest.raises(SetupError, match=r"(?s)'vibes'.*9\.1"):
        read(Recording.open(folder))
