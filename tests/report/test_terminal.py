import io

import pytest
from rich.console import Console

from recordings import fault, judged, request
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
