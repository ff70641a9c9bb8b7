"""What a run shows while it goes: a live view on a terminal, plain lines when piped."""

import asyncio
from collections import Counter, deque
from contextlib import suppress
from typing import NoReturn

from rich.console import Console
from rich.live import Live as LiveRegion
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stagestorm.outcomes import Outcome
from stagestorm.plan.traffic import MAX_SHAPE_S
from stagestorm.report.live import Live
from stagestorm.report.terminal import STYLES
from stagestorm.report.text import one_line, printable
from stagestorm.units import format_number

_REFRESH_S = 0.25
_LATELY_S = 2.0
_PLAIN_EVERY_S = 5.0
_MAX_PLAIN_LINES = 120
_WIDEST_BAR = 40


class Progress:
    """With no console it shows nothing."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console

    def say(self, text: str) -> None:
        # A closed pipe or terminal must not stop a run that is still to be saved.
        with suppress(OSError):
            if self._console:
                self._console.print(printable(text), soft_wrap=True)

    def notify(self, text: str) -> None:
        """What needs attention even where the rest is not shown, as in a search's trials."""
        self.say(text)

    async def follow(self, live: Live) -> NoReturn:
        """Runs until it is cancelled.

        It writes from a thread, so that a terminal held by Ctrl-S cannot make a fault late.
        """
        if self._console and self._console.is_interactive:
            with suppress(OSError):
                await _redraw(self._console, live)
        said, said_at_s = "", 0.0
        length_s = 0.0 if _open_ended(live) else live.outline.duration_s
        every_s = min(max(_PLAIN_EVERY_S, length_s / _MAX_PLAIN_LINES), 60.0)
        while True:
            state = f"{live.phase} {sorted(live.active_faults)}"
            if self._console and (state != said or live.elapsed_s - said_at_s >= every_s):
                said, said_at_s = state, live.elapsed_s
                await asyncio.to_thread(self.say, plain_line(live))
            await asyncio.sleep(_REFRESH_S)


class Pace:
    """How many requests a second have lately ended in each outcome."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, Counter[Outcome]]] = deque()

    def per_s(self, now_s: float, outcomes: Counter[Outcome]) -> dict[Outcome, float]:
        self._seen.append((now_s, outcomes.copy()))
        while len(self._seen) > 2 and now_s - self._seen[1][0] >= _LATELY_S:
            self._seen.popleft()
        then_s, then = self._seen[0]
        if now_s - then_s < _LATELY_S / 2:
            return {}
        return {name: count / (now_s - then_s) for name, count in (outcomes - then).items()}


def plain_line(live: Live) -> str:
    return f"{_clock(live):>8}  {_doing(live)}  {_so_far(live)}".rstrip()


def live_view(live: Live, pace: Pace, width: int) -> Table:
    """It keeps its height, so that nothing jumps as a fault comes and goes."""
    top = Table.grid(padding=(0, 1))
    length_s = None if _open_ended(live) else live.outline.duration_s
    bar_width = max(1, min(_WIDEST_BAR, width - 24))
    top.add_row(_clock(live), ProgressBar(length_s, live.elapsed_s, width=bar_width))
    rates = pace.per_s(live.elapsed_s, live.outcomes)
    lately = {name: f"{rate:,.{0 if rate >= 10 else 1}f}/s" for name, rate in rates.items()}
    rows = {
        "load": Text(_load(live)),
        **({"faults": _faults(live)} if live.outline.faults else {}),
        "now": _counted(lately),
        "so far": _so_far(live),
    }
    view = Table.grid(padding=(0, 2))
    view.add_column(style="dim", no_wrap=True, min_width=6)
    view.add_column(no_wrap=True, overflow="ellipsis", max_width=max(1, width - 8))
    view.add_row("time", top)
    for label, text in rows.items():
        view.add_row(label, text)
    return view


async def _redraw(console: Console, live: Live) -> NoReturn:
    pace = Pace()
    with LiveRegion(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as region:
        while True:
            view = live_view(live, pace, console.width)
            await asyncio.to_thread(region.update, view, refresh=True)
            await asyncio.sleep(_REFRESH_S)


def _clock(live: Live) -> str:
    of = "" if _open_ended(live) else f"/{live.outline.duration_s:.0f}s"
    return f"{live.elapsed_s:{len(of[2:])}.0f}s{of}"


def _load(live: Live) -> str:
    phase, per_s = live.phase, live.offered_per_s
    if not phase:
        return "finishing"
    return one_line(phase) + ("" if per_s is None else f" at {format_number(per_s)}/s")


def _active(live: Live) -> list[str]:
    return [f"⚡{one_line(name)}" for name in sorted(live.active_faults)]


def _doing(live: Live) -> str:
    return " ".join([_load(live), *_active(live)])


def _faults(live: Live) -> Text:
    if active := _active(live):
        return Text(" ".join(active), style="bold magenta")
    coming = [
        (start_s - live.elapsed_s, fault.name)
        for fault in live.outline.faults
        for start_s, _ in fault.spells
        if start_s > live.elapsed_s
    ]
    if not coming:
        return Text("none now", style="dim")
    wait_s, name = min(coming)
    return Text(f"{one_line(name)} in {max(1.0, wait_s):.0f}s", style="dim")


def _open_ended(live: Live) -> bool:
    return live.outline.closed_loop and live.outline.duration_s == MAX_SHAPE_S


def _so_far(live: Live) -> Text:
    counts = [*live.outcomes.items(), ("in flight", live.in_flight)]
    return _counted({name: f"{count:,}" for name, count in counts if count})


def _counted(figures: dict[Outcome, str] | dict[str, str]) -> Text:
    parts = (Text(f"{figure} {name}", STYLES.get(name, "")) for name, figure in figures.items())
    return Text(", ").join(parts)
