import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagestorm.errors import SetupError
from stagestorm.plan.files.trace import read_trace


def column(*cells, header="time"):
    return "\n".join([header, *cells, ""])


def test_a_trace_is_the_same_however_it_was_saved(write, saved):
    trace = read_trace(
        write(saved("offset_s|prompt_tokens|city\n2.75|30|Köln\n0.5||a\n2.75|7|b\n"))
    )
    assert trace.offsets_s.tolist() == [0, 2.25, 2.25]
    np.testing.assert_equal(trace.tokens["input_tokens"], [np.nan, 30, 7])
    assert any("sorted by time" in note for note in trace.notes)


@pytest.mark.parametrize(
    ("text", "gap_s", "said"),
    [
        (
            "TIMESTAMP,ContextTokens,GeneratedTokens\n"
            "2022-05-01 10:00:00.0000001,10,1\n2022-05-01 10:00:01.5000004,20,2\n",
            1.5000003,
            "dates",
        ),
        (
            '{"timestamp": 0, "input_length": 10, "output_length": 1, "hash_ids": [0]}\n'
            '{"timestamp": 1500, "input_length": 20, "output_length": 2, "hash_ids": [1]}\n',
            1.5,
            "Mooncake",
        ),
        (
            "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
            "7,m,10,1,11,API log\n1507,m,20,2,22,API log\nTotal,,30,3,33,\n",
            1500,
            "BurstGPT",
        ),
    ],
)
def test_public_layouts_need_no_options(write, text, gap_s, said):
    trace = read_trace(write(text, ".log"))
    assert trace.offsets_s.tolist() == [0, gap_s]
    assert trace.tokens["input_tokens"].tolist() == [10, 20]
    assert trace.tokens["output_tokens"].tolist() == [1, 2]
    assert said in " ".join(trace.notes)


@pytest.mark.parametrize(
    ("first", "second", "gap_s"),
    [
        ("2024-03-31T01:59:59+01:00", "2024-03-31T03:00:00+0200", 1),
        ("2024-03-01 10:00:00 UTC", "2024-03-01 15:30:01,5 +05:30", 1.5),
        ("2024-11-03 01:59:59 EDT", "2024-11-03 01:00:00 EST", 1),
        ("2024-03-31 01:59:59 Europe/Berlin", "2024-03-31 03:00:00 Europe/Berlin", 1),
        ("2024-03-31 01:59:59 CET", "2024-03-31 03:00:00 CEST", 1),
        ("2024-03-01 00:00:00 PST", "2024-03-01 17:00:01 KST", 1),
        ("2024-03-01 10:00:00 UTC", "2024-03-01 11:00:01 GMT+1", 1),
        ("Thurs 31 Dec 99 23:59:59", "1 Jan 00 00:00:00", 1),
        ("2024-03-01 10:00:00 IST", "2024-03-01 10:00:01 IST", 1),
        ("[31/Oct/2000:23:59:59 -0700]", "[01/Nov/2000:00:00:00 -0700]", 1),
        ("Thu, 29 Feb 2024 23:59:59 GMT", "Fri Mar  1 00:00:00 UTC 2024", 1),
        ("March 1st, 2024 at 11:59 PM", "2-Mar-24 12:00 a.m.", 60),
        ("1/31/2024 11:59:59 PM", "2/1/2024", 1),
        ("31/01/2024 23:59", "01/02/2024 00:00", 60),
        ("01.02.2024 23:59", "02.02.2024 00:00", 60),
        ("01/02/2024 10:00", "01/02/2024 10:01", 60),
        ("20240301235959", "20240302T000000", 1),
        ("0:59:59.75", "1:00:00", 0.25),
        ("500ms", "1m", 59.5),
        ("1700000000.1", "1700000000.3", 0.2),
        ("1700000000100", "1,700,000,000,300", 0.2),
        ("1700000000100000", "1700000000300000", 0.2),
        ("1700000000100000000", "1700000000300000000", 0.2),
    ],
)
def test_spellings_of_time(write, first, second, gap_s):
    assert read_trace(write(column(first, second))).offsets_s.tolist() == [0, gap_s]


@pytest.mark.parametrize(
    ("text", "asked", "options", "gap_s"),
    [
        (column("0", "250"), "time_unit", {"time_unit": "ms"}, 0.25),
        ("start_time_s,end_time_s\n0,5\n1,9\n", "time_column", {"time_column": "End Time S"}, 4),
        ("n,moment_s\n1,0\n2,3\n", "time_column", {"time_column": "moment_s"}, 3),
        (column("01/02/2024", "02/02/2024"), "date_order", {"date_order": "dmy"}, 86_400),
        (column("01/02/2024", "02/02/2024"), "date_order", {"date_order": "mdy"}, 31 * 86_400),
        (column("24/02/01", "24/02/02"), "date_order", {"date_order": "dmy"}, 365 * 86_400),
    ],
)
def test_asks_for_the_key_that_settles_it(write, problems, text, asked, options, gap_s):
    (problem,) = problems(read_trace, write(text))
    assert f"load.{asked}" in problem.message
    assert read_trace(write(text), **options).offsets_s.tolist() == [0, gap_s]


@pytest.mark.parametrize(
    "text",
    [
        "Date,Time\n2024-03-01,23:59:59\n2024-03-02,00:00:01\n",
        "response_time_ms,Time (ms)\n9,0\n5,2000\n",
        '[{"createdAt": 1700000000}, {"createdAt": 1700000002}]',
    ],
)
def test_finds_the_time(write, text):
    assert read_trace(write(text)).offsets_s.tolist() == [0, 2]


def test_token_counts(write):
    text = 'time_s,Prompt Tokens,tokens_per_s,token\n0,"1,200",1.5,a\n1,1.200,2,b\n2,n/a,3,c\n'
    tokens = read_trace(write(text)).tokens
    assert list(tokens) == ["Prompt Tokens", "input_tokens"]
    np.testing.assert_equal(tokens["Prompt Tokens"], [1200, 1200, np.nan])
    late = read_trace(write('{"t_s": 0, "time_s": 0}\n{"time_s": 1, "tokens": 5}\n'), "time_s")
    np.testing.assert_equal(late.tokens["tokens"], [np.nan, 5])


@pytest.mark.parametrize("cell", ["1 200", "1200,0", "1.200,0", "1,200.00", "1.200e+03"])
def test_spellings_of_a_count(write, cell):
    assert read_trace(write(f"time_s\ttokens\n0\t{cell}\n")).tokens["tokens"].tolist() == [1200]


def test_token_counts_under_usage_as_in_a_log_of_completions(write):
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "total_time": 0.2}
    records = [{"created": 1700000000, "usage": usage}, {"created": 1700000002, "usage": None}]
    tokens = read_trace(write("\n".join(map(json.dumps, records)), ".jsonl")).tokens
    np.testing.assert_equal(tokens["input_tokens"], [9, np.nan])
    np.testing.assert_equal(tokens["output_tokens"], [4, np.nan])


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("time_s,tokens\n0,1\n,2\n", 3, "has no 'time_s'"),
        ("time_s,tokens\n0,1\n1,-2\n", 3, "not a count"),
        ("time_s\n", None, "no requests"),
        ("time_ms;n\n0;a\n1.234;b\n", 3, "could be 1234 or 1.234"),
        (column("0", "1,234", header="time_ms"), 3, "could be 1234 or 1.234"),
        (column("0", "1", "inf", header="time_s"), 4, "not a number"),
        (column("1700000000", "1700000001000"), 3, "Use one unit"),
        (column("1.70016E+12", "1.70016E+12"), 2, "rounded"),
        (column("2024-02-28 10:00", "2024-02-30 10:00"), 3, "not a date"),
        (column("2024-03-01T10:00:00Z", "2024-03-01T11:00:00"), 3, "no zone"),
        (column("2024-03-01 10:00 UTC", "2024-03-01 11:00 IST"), 3, "not known"),
        (column("2024-03-01 10:00 UTC", "2024-03-01 11:00 CST"), 3, "not known"),
        (column("31-Mar-24 10:00", "32-Mar-24 10:00"), 3, "not a date"),
        (column("1 Mar 2024 10:00", "2 Mar 10:00"), 3, "not a date"),
        (column("2024-03-01 10:00", "1970-01-01 00:00"), 3, "10 years"),
        (column("23:59:59", "00:00:01"), 3, "past midnight"),
        (column("17:03.9", "17:04.0"), 2, "minutes and seconds"),
        ('{"time_s": 0}\n[1]\n', 2, "not a record"),
    ],
)
def test_refuses(write, problems, text, line, said):
    (problem,) = problems(read_trace, write(text))
    assert said in problem.message
    assert problem.line == line


SPELLINGS = [
    datetime.isoformat,
    lambda moment: f"{moment:%d.%m.%Y %H:%M:%S,%f}",
    lambda moment: f"{moment:%a, %d %b %Y %I:%M:%S.%f %p %z}",
    lambda moment: f"{moment:%Y/%m/%d %H:%M:%S.%f}0",
    lambda moment: round(moment.timestamp() * 1000),
    datetime.timestamp,
]


@given(st.lists(st.integers(0, 10**11), min_size=1), st.sampled_from(SPELLINGS))
def test_any_times_come_back_sorted_with_their_tokens(write, times_ms, spell):
    start = datetime(2023, 12, 31, 23, 59, tzinfo=UTC)
    times = [spell(start + timedelta(milliseconds=ms)) for ms in times_ms]
    rows = "".join(f"{time}\t{row}\n" for row, time in enumerate(times))
    records = "\n".join(json.dumps({"ts": time, "tokens": row}) for row, time in enumerate(times))
    for path in (write(f"ts\ttokens\n{rows}"), write(records, ".jsonl")):
        trace = read_trace(path)
        expected_s = [(ms - min(times_ms)) / 1000 for ms in sorted(times_ms)]
        assert trace.offsets_s.tolist() == pytest.approx(expected_s, abs=1e-7, rel=0)
        assert trace.tokens["tokens"].tolist() == sorted(
            range(len(times)), key=times_ms.__getitem__
        )


PIECES = ["2024-03-01", "01/02/03", "10:00:00", "1e308", "99", "PM", "Mar", *"0-+.,;:/TZ s\n\n"]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from([None, "s"]))
def test_nonsense_is_read_or_refused(write, pieces, unit):
    with suppress(SetupError):
        offsets_s = read_trace(write(column("".join(pieces))), time_unit=unit).offsets_s
        assert offsets_s[0] == 0
        assert np.isfinite(offsets_s).all()
