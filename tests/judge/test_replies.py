import pyarrow.parquet as pq
import pytest

from recordings import judged, record, request
from stagestorm.judge.expectations import Expectation
from stagestorm.judge.grammar import parse_clause
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.replies import TokenPercentiles, summarise_replies
from stagestorm.judge.scope import whole_run
from stagestorm.record.reader import Recording
from stagestorm.record.rows import Exchange


def replied(status):
    return request("ok" if status < 300 else "error")._replace(exchange=Exchange(status))


def streamed(ttft_ms=100.0, per_s=50.0, outcome="ok", **more):
    exchange = Exchange(200, ttft_ms, 10.0, 30.0, 20, per_s)
    return request(outcome, latency_ms=400.0, **more)._replace(exchange=exchange)


GOOD = [streamed()] * 90
STALLED = streamed(outcome="timeout", per_s=None)
EMPTY = streamed(None, None, "error")
WHOLE = replied(200)._replace(latency_ms=900.0)
REFUSED = request("blocked")._replace(exchange=Exchange(400))
TIMEOUT, UNSENT = request("timeout"), request("unsent")


@pytest.mark.parametrize(
    ("rows", "text", "verdict", "observed"),
    [
        ([replied(200), replied(500)], "status_429 == 0", "pass", 0),
        ([replied(200), replied(429)], "status_429 == 0", "fail", 1),
        ([replied(499), replied(500), replied(599)], "status_5xx == 2", "pass", 2),
        ([replied(200), UNSENT], "status_429 == 0", "inconclusive", 0),
        ([replied(429), UNSENT], "status_429 == 0", "fail", 1),
        ([replied(200), request("lost", kind="actor_died")], "status_429 < 1", "inconclusive", 0),
        ([request(), TIMEOUT], "status_429 == 0", "inconclusive", None),
        ([replied(200)] * 98 + [replied(503), TIMEOUT], "status_5xx_rate < 5%", "pass", 0.01),
        ([replied(200)] * 10, "status_5xx_rate < 5%", "inconclusive", 0),
        (GOOD, "ttft_p95 < 200ms", "pass", 100),
        (GOOD, "ttft_max < 50ms", "fail", 100),
        (GOOD[:59], "ttft_p95 < 200ms", "inconclusive", 100),
        (GOOD + [TIMEOUT] * 10, "ttft_p95 < 1m", "fail", 5000),
        ([TIMEOUT] * 10, "ttft_p50 < 1s", "fail", 5000),
        (GOOD + [STALLED] * 10, "ttft_p95 < 200ms", "pass", 100),
        (GOOD + [UNSENT] * 10, "ttft_p95 < 200ms", "inconclusive", 100),
        ([streamed(lag_ms=60.0)] * 90, "ttft_p95 < 50ms", "inconclusive", 100),
        ([streamed(1.0, outcome="error")] * 200 + GOOD, "ttft_p50 < 50ms", "fail", 100),
        ([replied(200)] * 90 + [TIMEOUT], "ttft_p95 < 200ms", "inconclusive", None),
        (GOOD[:24] + [EMPTY] * 96, "ttft_p50 < 1m", "fail", 5000),
        (GOOD[:24] + [streamed(None)] * 96, "ttft_p50 < 1m", "fail", 5000),
        (GOOD + [replied(503)] * 10, "ttft_p95 < 1m", "fail", 5000),
        (GOOD + [streamed(300.0, outcome="error")] * 10, "ttft_p95 < 200ms", "fail", 300),
        (GOOD + [WHOLE] * 10, "ttft_p95 < 1s", "pass", 900),
        (GOOD + [REFUSED] * 200, "ttft_p50 < 200ms", "pass", 100),
        (GOOD, "token_gap_p95 < 20ms", "pass", 10),
        (GOOD, "longest_token_gap_p95 < 20ms", "fail", 30),
        (GOOD + [STALLED] * 10, "token_gap_p95 < 20ms", "fail", 5000),
        (GOOD, "tokens_per_s_p5 > 40", "pass", 50),
        (GOOD[:59], "tokens_per_s_p5 > 40/s", "inconclusive", 50),
        (GOOD + [streamed(per_s=5.0)] * 10, "tokens_per_s_p5 > 40", "fail", 5),
        (GOOD + [STALLED] * 10, "tokens_per_s_p5 > 1", "fail", 0),
        (GOOD + [STALLED] * 10, "tokens_per_s_p50 > 40", "pass", 50),
        ([*GOOD, STALLED], "tokens_per_s_min > 1", "fail", 0),
        (GOOD + [UNSENT] * 10, "tokens_per_s_p5 > 40", "inconclusive", 50),
        ([streamed(lag_ms=200.0)] * 90, "tokens_per_s_p5 > 80", "inconclusive", 50),
    ],
)
def test_verdicts(tmp_path, rows, text, verdict, observed):
    found = judged(tmp_path, rows, [text]).expectations[0]
    assert (found.verdict, found.observed) == (verdict, observed)


def test_a_tag_picks_its_own_requests(tmp_path):
    rows = GOOD + [streamed(900.0, case=1)] * 10
    summary = judged(tmp_path, rows, ["ttft_p50(tag=long) < 1s"], tags={"long": (1,)})
    assert summary.expectations[0].observed == 900


def test_a_misspelt_metric_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'ttft_p95'"):
        Expectation.of(parse_clause("ttft95 < 1s"))


def summary_of(folder):
    ledger = Ledger(Recording.open(folder))
    everything = ledger.select(whole_run(ledger.outline))
    return summarise_replies(everything, everything)


def test_the_summary(tmp_path):
    summary = summary_of(record(tmp_path, [*GOOD, replied(429), UNSENT]))
    assert (summary.statuses, summary.output_tokens) == ({"200": 90, "429": 1}, 1800)
    assert summary.ttft_ms == TokenPercentiles(100, 100, 100, pytest.approx(590))
    assert (summary.token_gap_ms.p50, summary.tokens_per_s.p5) == (10, 50)


def test_a_plain_http_run_has_only_statuses(tmp_path):
    summary = summary_of(record(tmp_path, [replied(200), TIMEOUT]))
    assert (summary.statuses, summary.ttft_ms, summary.tokens_per_s) == ({"200": 1}, None, None)


def test_a_run_saved_without_these_columns_has_no_summary(tmp_path):
    path = record(tmp_path, [request()]) / "requests.parquet"
    pq.write_table(pq.read_table(path).drop_columns(["status"]), path)
    assert summary_of(tmp_path) is None
