"""The plans that ship with Stagestorm, and finding a plan by path or by name."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stagestorm.errors import KeyPath, Problem, SetupError, nearest, suggest

_PACKAGE = Path(__file__).resolve().parents[1]
_TOPIC = re.compile(r"(?<=-\d{3})-.*")


def shipped(folder: str) -> Path:
    """A folder that is inside the package in a wheel, and at the top of a checkout."""
    installed = _PACKAGE / "ready" / folder
    return installed if installed.is_dir() else _PACKAGE.parents[1] / folder


def ready_plans() -> dict[str, Path]:
    """A mission is named by its id: `route-004-fallback.yaml` is `route-004`."""
    paths = shipped("chaos").rglob("*.yaml")
    return dict(sorted((_TOPIC.sub("", path.stem), path) for path in paths))


def ready_group(name: str) -> list[Path]:
    """The ready plans in the folder of that name, such as `missions`."""
    top = shipped("chaos")
    return [path for path in ready_plans().values() if path.parent == top / name != top]


def ready_profiles() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in shipped("loadprofiles").glob("*.yaml")))


def find_plan(name: str | Path) -> Path:
    """A file of that name takes precedence over a ready plan."""
    path, ready = Path(name), ready_plans()
    # Path.exists raises for a name that is too long, or in a folder that may not be read.
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if os.path.exists(path) and not is_folder:  # noqa: PTH110
        return path
    if str(name) in ready:
        return ready[str(name)]
    if is_folder:
        raise SetupError(f"{path} is a folder. Name a plan in it.")
    if group := ready_group(str(name)):
        first = _TOPIC.sub("", group[0].stem)
        raise SetupError(f"{name} is a group of ready plans. Name one of them, such as {first}.")
    nearby = []
    with suppress(OSError, ValueError):
        nearby = sorted(str(file) for file in path.parent.glob("*.y*ml"))
    raise SetupError(
        f"There is no plan file or ready plan '{name}'. {suggest(str(name), [*nearby, *ready])}"
    )


def find_file(name: str, search_paths: Sequence[str]) -> Path | None:
    """A file that a plan names."""
    paths = (Path(folder, os.path.expanduser(name)) for folder in search_paths)  # noqa: PTH111
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def require_file(name: str, search_paths: Sequence[str], key: KeyPath) -> Path:
    if path := find_file(name, search_paths):
        return path
    within = Path(name).parent
    nearby = []
    with suppress(OSError, ValueError):
        nearby = [
            str(within / file.name)
            for file in Path(search_paths[0], within).iterdir()
            if file.is_file()
        ]
    hint = f" Did you mean '{near}'?" if (near := nearest(name, nearby)) else ""
    message = f"there is no file {name} beside the plan or in the working folder.{hint}"
    raise SetupError(Problem(message, key))
