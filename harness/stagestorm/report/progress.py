"""A run's progress: its totals so far, shown live on a terminal or as plain lines when piped."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from rich.console import Console
from rich.live import Live as LiveRegion
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stagestorm.outcomes import Outcome
from stagestorm.plan.schedule import MAX_SHAPE_S, Schedule
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Outline
from stagestorm.record.rows import EventRow, RequestRow, Sink
from stagestorm.report.terminal import STYLES
from stagestorm.report.text import one_line, printable
from stagestorm.units import format_number

_REFRESH_S = 0.25
_RECENT_S = 2.0
_PLAIN_EVERY_S = 5.0
_MAX_PLAIN_LINES = 120
_MAX_BAR_WIDTH = 40


class LiveTotals(Sink):
    """A run's totals so far. Every live view reads them, and no verdict does."""

    def __init__(self, outline: Outline, schedule: Schedule | None) -> None:
        self.outline = outline
        self.origin_at: float | None = None
        self.sent = 0
        self.outcomes: Counter[Outcome] = Counter(dict.fromkeys(Outcome, 0))
        self.active_faults: set[str] = set()
        self._schedule = schedule

    @property
    def elapsed_s(self) -> float:
        return 0.0 if self.origin_at is None else max(0.0, time.monotonic() - self.origin_at)

    @property
    def duration_s(self) -> float | None:
        """None if a locustfile's shape decides when the run ends."""
        is_open_ended = self.outline.closed_loop and self.outline.duration_s == MAX_SHAPE_S
        return None if is_open_ended else self.outline.duration_s

    @property
    def in_flight(self) -> int:
        return max(0, self.sent - self.outcomes.total() + self.outcomes[Outcome.UNSENT])

    @property
    def phase(self) -> str | None:
        """None before and after the load."""
        current = (w.name for w in self.outline.phases if self.elapsed_s < w.end_s)
        return None if self.origin_at is None else next(current, None)

    @property
    def offered_per_s(self) -> float | None:
        """None in a closed loop, where the target sets the pace."""
        if self._schedule is None:
            return None
        return self._schedule.rate_at(self.elapsed_s) if self.phase else 0.0

    def requests(self, rows: Sequence[RequestRow]) -> None:
        self.outcomes.update(row.outcome for row in rows)

    def events(self, rows: Sequence[EventRow]) -> None:
        for row in rows:
            if row.type == FAULT_STARTED:
                self.active_faults = self.active_faults | {str(row.subject)}
            elif row.type == FAULT_ENDED:
                self.active_faults = self.active_faults - {str(row.subject)}


class Progress:
    """Prints a run's messages and progress. With no console, it prints nothing."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console

    def say(self, text: str) -> None:
        # A closed pipe or terminal must not stop a run that is still to be saved.
        with suppress(OSError):
            if self._console:
                self._console.print(printable(text), soft_wrap=True)

    def notify(self, text: str) -> None:
        """Prints a message that is shown even where progress is not, as in a search's trials."""
        self.say(text)

    async def follow(self, live: LiveTotals) -> NoReturn:
        """Runs until it is cancelled.

        It writes from a thread, so that a terminal held by Ctrl-S cannot make a fault late.
        """
        if self._console and self._console.is_interactive:
            with suppress(OSError):
                await _redraw(self._console, live)
        shown, shown_at_s = "", 0.0
        every_s = min(max(_PLAIN_EVERY_S, (live.duration_s or 0) / _MAX_PLAIN_LINES), 60.0)
        while True:
            state = f"{live.phase} {sorted(live.active_faults)}"
            if self._console and (state != shown or live.elapsed_s - shown_at_s >= every_s):
                shown, shown_at_s = state, live.elapsed_s
                await asyncio.to_thread(self.say, plain_line(live))
            await asyncio.sleep(_REFRESH_S)


class RecentRates:
    """The recent rate of each outcome, in requests a second."""

    def __init__(self) -> None:
        self._seen: deque[tuple[float, Counter[Outcome]]] = deque()

    def per_s(self, now_s: float, outcomes: Counter[Outcome]) -> dict[Outcome, float]:
        self._seen.append((now_s, outcomes.copy()))
        while len(self._seen) > 2 and now_s - self._seen[1][0] >= _RECENT_S:
            self._seen.popleft()
        then_s, then = self._seen[0]
        if now_s - then_s < _RECENT_S / 2:
            return {}
        return {name: count / (now_s - then_s) for name, count in (outcomes - then).items()}


def plain_line(live: LiveTotals) -> str:
    return f"{_clock(live):>8}  {_load_and_faults(live)}  {_so_far(live)}".rstrip()


def live_view(live: LiveTotals, recent_rates: RecentRates, width: int) -> Table:
    """The view has a fixed height, so it does not jump when a fault starts or ends."""
    top = Table.grid(padding=(0, 1))
    bar_width = max(1, min(_MAX_BAR_WIDTH, width - 24))
    top.add_row(_clock(live), ProgressBar(live.duration_s, live.elapsed_s, width=bar_width))
    rates = recent_rates.per_s(live.elapsed_s, live.outcomes)
    recent = {name: f"{rate:,.{0 if rate >= 10 else 1}f}/s" for name, rate in rates.items()}
    rows = {
        "load": Text(_load(live)),
        **({"faults": _faults(live)} if live.outline.faults else {}),
        "now": _counted(recent),
        "so far": _so_far(live),
    }
    view = Table.grid(padding=(0, 2))
    view.add_column(style="dim", no_wrap=True, min_width=6)
    view.add_column(no_wrap=True, overflow="ellipsis", max_width=max(1, width - 8))
    view.add_row("time", top)
    for label, text in rows.items():
        view.add_row(label, text)
    return view


async def _redraw(console: Console, live: LiveTotals) -> NoReturn:
    recent_rates = RecentRates()
    with LiveRegion(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as region:
        while True:
            view = live_view(live, recent_rates, console.width)
            await asyncio.to_thread(region.update, view, refresh=True)
            await asyncio.sleep(_REFRESH_S)


def _clock(live: LiveTotals) -> str:
    of = "" if live.duration_s is None else f"/{live.duration_s:.0f}s"
    return f"{live.elapsed_s:{len(of[2:])}.0f}s{of}"


def _load(live: LiveTotals) -> str:
    phase, per_s = live.phase, live.offered_per_s
    if not phase:
        return "finishing"
    return one_line(phase) + ("" if per_s is None else f" at {format_number(per_s)}/s")


def _active(live: LiveTotals) -> list[str]:
    return [f"⚡{one_line(name)}" for name in sorted(live.active_faults)]


def _load_and_faults(live: LiveTotals) -> str:
    return " ".join([_load(live), *_active(live)])


def _faults(live: LiveTotals) -> Text:
    if active := _active(live):
        return Text(" ".join(active), style="bold magenta")
    coming = [
        (start_s - live.elapsed_s, fault.name)
        for fault in live.outline.faults
        for start_s, _ in fault.intervals
        if start_s > live.elapsed_s
    ]
    if not coming:
        return Text("none now", style="dim")
    wait_s, name = min(coming)
    return Text(f"{one_line(name)} in {max(1.0, wait_s):.0f}s", style="dim")


def _so_far(live: LiveTotals) -> Text:
    counts = [*live.outcomes.items(), ("in flight", live.in_flight)]
    return _counted({name: f"{count:,}" for name, count in counts if count})


def _counted(figures: dict[Outcome, str] | dict[str, str]) -> Text:
    parts = (Text(f"{figure} {name}", STYLES.get(name, "")) for name, figure in figures.items())
    return Text(", ").join(parts)
