"""Two real runs of format 1, one finished and one killed.

They are never regenerated: every later release must open them as they are.
"""

import shutil
from pathlib import Path

import numpy as np

from stagestorm.judge.verdict import judge
from stagestorm.record.reader import Recording
from stagestorm.recorder import open_run

HERE = Path(__file__).parent


def test_a_run_of_format_1_opens_whole():
    summary = judge(Recording.open(HERE / "format-1")).as_json()
    assert summary["verdict"] == "fail"
    assert summary["reasons"] == [
        "p95 < 1s during steady: observed 1.11s.",
        "wrong == 0: observed 18.",
    ]
    assert summary["outcomes"].items() >= {"ok": 103, "blocked": 19, "wrong": 18}.items()
    assert round(summary["latency_ms"]["p95"]) == 1114
    assert summary["stages"]["retrieve"]["runs"] == 121
    assert summary["dependencies"]["llm"]["statuses"] == {"200": 121, "429": 14}
    assert summary["wrong_examples"][0]["faults"] == ["db-down"]
    assert round(summary["peak_memory_bytes"] / 1e6) == 149
    assert Recording.open(HERE / "format-1").resources["loop_lag_ms"].count() == 60


def test_a_killed_run_of_format_1_is_recovered_with_the_same_schedule(tmp_path):
    recovered = open_run(shutil.copytree(HERE / "format-1-killed", tmp_path / "run"))
    summary = judge(recovered)
    assert summary.verdict == "inconclusive"
    assert "killed or crashed at about 3.9s" in summary.reasons[0]
    outcomes = {name: count for name, count in summary.outcomes.items() if count}
    assert outcomes == {"ok": 51, "blocked": 10, "wrong": 18, "lost": 22, "unsent": 39}
    assert (summary.stages["retrieve"].runs, summary.dependencies["llm"].calls) == (69, 69)
    finished = Recording.open(HERE / "format-1")
    for column in ("due_s", "case"):
        assert np.allclose(recovered.column(column), finished.column(column))
