"""From what was typed for A and B to their runs."""

import glob
from pathlib import Path

from stagestorm.errors import Problem, SetupError
from stagestorm.record.manifest import MANIFEST
from stagestorm.record.reader import Recording
from stagestorm.search.compare.windows import window_names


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
    """What is neither a run nor holds any is returned too, for the reader to say why."""
    if _is_run(folder) or not folder.is_dir():
        return [folder]
    return sorted(filter(_is_run, folder.iterdir())) or [folder]


def _is_run(folder: Path) -> bool:
    """One that was killed as it started counts, so that it is refused and not passed over."""
    started = (folder / "logs").is_dir() and (folder / "plan.yaml").exists()
    return started or (folder / MANIFEST).exists()
