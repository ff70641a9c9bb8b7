import io

import numpy as np
import pytest
from rich.console import Console

from recordings import fault, judged, request
from stagestorm.report.html.bins import BucketedLatencies, ExactLatencies
from stagestorm.report.terminal import print_summary

HOSTILE = "<script>alert(1)</script> [bold]x[/bold] \x1b[2J"


@pytest.fixture
def summary(tmp_path):
    wrong = request("wrong", kind="check:$", input="2+2", expected="4", got=HOSTILE)
    rows = [request()] * 4500 + [wrong] * 1234 + [request("error", kind="KeyError")] * 4266
    return judged(tmp_path, rows, faults=[fault("outage", 4, 2)], proxy="embedded")


def shown(summary, width):
    console = Console(file=io.StringIO(), width=width, markup=False)
    print_summary(console, summary)
    return console.file.getvalue()


def test_the_terminal_shows_the_verdict_and_an_example_as_text(summary):
    text = shown(summary, 200)
    for part in ("FAIL", "1,234 wrong answers", "2+2", "outage", "[bold]x[/bold] \\x1b[2J"):
        assert part in text
    assert "\x1b" not in text
    assert "doctor --install" in text


@pytest.mark.parametrize("width", [40, 80, 200])
def test_no_figure_is_cut_to_fit_the_terminal(summary, width):
    line = next(line for line in shown(summary, width).splitlines() if line.startswith("whole run"))
    assert line.split()[2:] == ["10,000", "573", *["20ms"] * 3, "4,500", "1,234", "4,266", "-"]


@pytest.mark.parametrize("latencies", [ExactLatencies(3, 300), BucketedLatencies(3)])
def test_a_chart_counts_failures_as_a_bound_does(latencies):
    failed = np.arange(100) < 10
    latencies.add(np.full(100, 0), np.where(failed, 900.0, 20.0), failed)
    latencies.add(np.full(100, 1), np.where(failed, 900.0, 1.0), ~failed)
    latencies.add(np.full(100, 2), np.where(failed, 900.0, 5.0), np.full(100, True))
    p50, p95, _ = latencies.percentiles()
    assert (p50, p95) == (pytest.approx([20, 900, 5], 0.02), pytest.approx([900] * 3, 0.02))
