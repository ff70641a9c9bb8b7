"""The live view, on a real pseudo-terminal and through a pipe."""

import asyncio
import io
import os
import re
import time
from collections import Counter
from contextlib import suppress

import pytest

from recordings import fault, request
from stagestorm.outcomes import Outcome
from stagestorm.plan.schedule import Schedule, Segment
from stagestorm.record.events import FAULT_STARTED
from stagestorm.record.manifest import Outline, Window
from stagestorm.record.rows import EventRow
from stagestorm.report.progress import LiveTotals, Progress, RecentRates, live_view
from stagestorm.report.terminal import plain_console

COLOUR = re.compile(r"\x1b\[(\d+;)*(3|9)\d[;m]")
ERASE_LINE = "\x1b[2K"


@pytest.fixture(autouse=True)
def _an_ordinary_terminal(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def live():
    windows = (Window("peak", "phase", 0, 900), fault("[red]outage", 800, 5))
    live = LiveTotals(Outline("test", 10, 5, windows), Schedule((Segment(0, 900, 200, 200),)))
    live.origin_at = time.monotonic() - 300
    live.requests([request()] * 1200 + [request("wrong")] * 3)
    return live


def follow(live, file, read):
    """All that it writes, up to its first figures and then to its end."""

    async def until_shown():
        task, text = asyncio.create_task(Progress(plain_console(file)).follow(live)), ""
        async with asyncio.timeout(30):
            while "1,200 ok" not in text:
                await asyncio.sleep(0.01)
                text += read()
        task.cancel()
        await asyncio.wait([task])
        return text

    return asyncio.run(until_shown()) + read()


def on_a_terminal(live):
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)

    def read():
        data = b""
        with suppress(BlockingIOError):
            while True:
                data += os.read(screen, 1 << 16)
        return data.decode(errors="replace")

    with os.fdopen(screen, "rb"), os.fdopen(terminal, "w", encoding="utf-8") as file:
        return follow(live, file, read)


def piped(live):
    file = io.StringIO()
    follow(live, file, file.getvalue)
    return file.getvalue()


def test_a_terminal_gets_a_view_that_is_redrawn_and_then_cleared(live):
    text = on_a_terminal(live)
    for part in ("s/900s", "━", "peak at 200/s", "[red]outage in", "3 wrong", "\x1b[?25h"):
        assert part in text
    assert COLOUR.search(text)
    assert text.endswith(ERASE_LINE)


def test_no_color_keeps_the_view_and_drops_the_colours(live, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    text = on_a_terminal(live)
    assert (ERASE_LINE in text, COLOUR.search(text)) == (True, None)


def test_a_dumb_terminal_gets_plain_lines(live, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    assert "\x1b" not in on_a_terminal(live)


@pytest.mark.parametrize("forced", ["", "1"])
def test_a_pipe_gets_plain_lines_even_where_ci_forces_colour(live, monkeypatch, forced):
    monkeypatch.setenv("FORCE_COLOR", forced)
    live.events([EventRow(0, FAULT_STARTED, "[red]outage")])
    line = r"\d+s/900s  peak at 200/s ⚡\[red\]outage  1,200 ok, 3 wrong\n"
    assert re.fullmatch(f"({line})+", piped(live))


@pytest.mark.parametrize("width", [20, 40, 200])
def test_the_view_keeps_its_height_at_any_width(live, width):
    console = plain_console(io.StringIO())
    console.width = width
    console.print(live_view(live, RecentRates(), width))
    lines = console.file.getvalue().splitlines()
    assert [line[:6].strip() for line in lines] == ["time", "load", "faults", "now", "so far"]


def test_the_pace_is_of_the_last_seconds_only():
    pace, counts = RecentRates(), Counter()
    for tick in range(40):
        counts[Outcome.OK if tick < 20 else Outcome.ERROR] += 25
        per_s = pace.per_s(tick / 4, counts)
    assert per_s == {Outcome.ERROR: 100}
