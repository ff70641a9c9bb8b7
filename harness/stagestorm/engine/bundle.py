"""Packs the user's code and cases into an archive for a cluster's nodes, and unpacks it there."""

import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stagestorm.errors import SetupError
from stagestorm.plan.model import Plan
from stagestorm.record.manifest import MANIFEST
from stagestorm.units import format_bytes
from stagestorm.worker.build import references

ARCHIVE = "bundle.zip"
CASES = "cases"
MAX_BYTES = 400 * 10**6
_NEVER = {"__pycache__", "node_modules"}
# What marks a virtual environment, and a conda environment.
_LEFT_OUT_BY = ("pyvenv.cfg", "conda-meta")


def pack(archive: Path, plan: Plan, search_paths: Sequence[str], cases: Path) -> list[str]:
    """Returns the search paths inside the archive. Raises SetupError.

    No code is packed if the plan names only installed packages.
    """
    files = {CASES: cases, f"{CASES}.offsets": cases.with_suffix(".offsets")}
    folders, inside = [Path(path) for path in search_paths], []
    if any(_holds(folder, code) for code in references(plan).values() for folder in folders):
        for folder in folders:
            top = min((f for f in folders if folder.is_relative_to(f)), key=lambda f: len(f.parts))
            name = Path(f"code-{folders.index(top)}", folder.relative_to(top))
            inside.append(str(name))
            files |= {str(name / path.relative_to(folder)): path for path in _files(folder)}
    _check_size(files)
    try:
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
            for folder_name in inside:
                packed.mkdir(folder_name)
            for file_name, path in files.items():
                packed.write(path, file_name)
    except OSError as error:
        raise SetupError(f"The code could not be packed for the cluster: {error}.") from None
    return inside or ["."]


def unpack(archive: Path) -> Path:
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(folder := archive.with_suffix(""))
    archive.unlink()
    return folder


def _holds(folder: Path, reference: str) -> bool:
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return (folder / source).is_file()
    top = source.partition(".")[0]
    return (folder / f"{top}.py").is_file() or (folder / top).is_dir()


def _files(folder: Path) -> Iterator[Path]:
    """Hidden files are left out, as that is where keys are kept."""
    seen = {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = {name: Path(parent, name).resolve() for name in folders}
        folders[:] = [n for n in folders if _travels(Path(parent, n)) and real[n] not in seen]
        seen.update(real[name] for name in folders)
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (path for path in paths if os.path.isfile(path))  # noqa: PTH113


def _travels(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _NEVER:
        return False
    is_a_run = all(os.path.exists(folder / name) for name in (MANIFEST, "logs"))  # noqa: PTH110
    return not (is_a_run or any(os.path.exists(folder / n) for n in _LEFT_OUT_BY))  # noqa: PTH110


def _check_size(files: Mapping[str, Path]) -> None:
    sizes = {path: path.stat().st_size for path in files.values()}
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise SetupError(
            f"The code and cases come to {format_bytes(total)}, and at most "
            f"{format_bytes(MAX_BYTES)} can travel to the cluster. The largest file is {largest} "
            f"({format_bytes(sizes[largest])}). Run from a folder with less in it, or install the "
            "code on the nodes."
        )
