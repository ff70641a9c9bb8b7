"""Finds the runs that were named for A and B, and reads them within a time budget."""

import glob
import signal
import time
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

from stagestorm.engine.interrupt import Interrupt
from stagestorm.errors import Problem, SetupError
from stagestorm.record.manifest import MANIFEST
from stagestorm.record.reader import Recording
from stagestorm.report.html.bins import Bins
from stagestorm.search.compare.comparison import Comparison, compare
from stagestorm.search.compare.digest import ChartLines, Digest, digest, window_names
from stagestorm.units import count_of, format_s

# With several lines on a chart, each must be smoother than a report's.
_MAX_REQUESTS_BINNED, _THINNING = 6_000, 2


def open_sides(a: str, b: str) -> tuple[list[Recording], list[Recording]]:
    """Raises SetupError, with every problem of both sides."""
    problems: list[Problem | str] = []
    sides = _open("A", a, problems), _open("B", b, problems)
    of_a = {run.folder.resolve() for run in sides[0]}
    problems += [
        f"{run.folder} is on both sides, which would hide a difference."
        for run in sides[1]
        if run.folder.resolve() in of_a
    ]
    if problems:
        raise SetupError(*problems)
    names = [[window_names(run.manifest.plan) for run in side] for side in sides]
    if not set.intersection(*map(set, names[0] + names[1])):
        listed = [" | ".join(dict.fromkeys(map(", ".join, side))) for side in names]
        raise SetupError(
            f"The runs have no window in common. A has: {listed[0]}. B has: {listed[1]}. "
            "Compare runs of one plan."
        )
    return sides


def _open(side: str, typed: str, problems: list[Problem | str]) -> list[Recording]:
    runs: dict[Path, Recording] = {}
    for part in [typed] if Path(typed).exists() else typed.split(","):
        try:
            folders = _folders(part.strip())
        except (SetupError, OSError) as error:
            problems.append(f"{side}: {error}")
            continue
        for folder in folders:
            if folder.resolve() in runs:
                problems.append(f"{side}: {folder} is named twice. One run is not two repeats.")
                continue
            try:
                runs[folder.resolve()] = Recording.open(folder)
            except SetupError as error:
                problems.append(f"{side}: {error}")
    return [runs[path] for path in sorted(runs)]


def _folders(text: str) -> list[Path]:
    if not text:
        raise SetupError("a name is empty. Name a run folder, such as runs/NAME.")
    named = [Path(text)]
    if not named[0].exists() and glob.escape(text) != text:
        matches = map(Path, sorted(glob.glob(str(named[0].expanduser()))))  # noqa: PTH207
        if not (named := [path for path in matches if path.is_dir()]):
            raise SetupError(f"no folder matches {text}.")
    return [run for folder in named for run in _runs_in(folder)]


def _runs_in(folder: Path) -> list[Path]:
    """A folder that is not a run and holds none is returned too, so that opening it says why."""
    if _is_run(folder) or not folder.is_dir():
        return [folder]
    return sorted(filter(_is_run, folder.iterdir())) or [folder]


def _is_run(folder: Path) -> bool:
    """A run that was killed as it started counts too, so that it is refused and not skipped."""
    started = (folder / "logs").is_dir() and (folder / "plan.yaml").exists()
    return started or (folder / MANIFEST).exists()


class _Stopped(Exception):
    pass


def compare_recordings(
    a: Sequence[Recording],
    b: Sequence[Recording],
    tolerance: float,
    budget_s: float,
    interrupt: Interrupt,
    say: Callable[[str], None],
    charted: bool = False,
) -> tuple[Comparison, dict[Path, ChartLines]]:
    deadline = time.monotonic() + budget_s

    def check_stop() -> None:
        if interrupt.number:
            raise _Stopped(f"Interrupted by {signal.Signals(interrupt.number).name}")
        if time.monotonic() > deadline:
            raise _Stopped(f"The --budget of {format_s(budget_s)} ran out")

    outlines = [run.manifest.plan for run in (*a, *b)]
    requests = min(_MAX_REQUESTS_BINNED, *(o.scheduled // _THINNING for o in outlines))
    edges_s = Bins.fitting(max(o.duration_s for o in outlines), requests).edges_s
    # Alternate between the sides, so that both have runs whenever the reading stops.
    turns = [(side, run) for pair in zip_longest(a, b) for side, run in enumerate(pair) if run]
    read: tuple[list[Digest], list[Digest]] = [], []
    charts, unfinished = {run.folder: ChartLines(edges_s) for _, run in turns}, None
    for done, (side, run) in enumerate(turns):
        try:
            check_stop()
            size = count_of(run.manifest.plan.scheduled, "request")
            say(f"Reading {done + 1} of {len(turns)}: {run.folder}, {size}")
            read[side].append(digest(run, charts[run.folder] if charted else None, check_stop))
        except _Stopped as why:
            unfinished = f"{why} with {done} of {len(turns)} runs read."
            break
    return compare(*read, tolerance, unfinished, interrupt.number if unfinished else None), charts
