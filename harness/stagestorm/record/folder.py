"""Creates a run folder, and writes to it safely on a disk that may fill."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from stagestorm.errors import SetupError

RESERVE = ".reserve"
"""A file that reserves disk space during a run, so that the run can finish on a full disk."""
# Enough for the reports, and for the rows that the tables still buffer.
RESERVE_BYTES = 4 << 20
_WRITTEN_BEFORE_LOAD = ("run.json", "plan.yaml", "command.txt", "journal")

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOW_BYTES = 16 << 20


@dataclass(frozen=True)
class RunFolder:
    path: Path
    _existed: bool

    @classmethod
    def claim(cls, name: str, out: Path | None) -> "RunFolder":
        """Takes `out`, which must be absent or empty. Without it, makes `runs/<time>-<name>`."""
        try:
            if out is not None:
                check_unused(out)
                return cls._take(out, out.exists())
            return cls._take(_new_folder(name), existed=False)
        except OSError as error:
            if is_full(error):
                raise SetupError(f"{unwritable(out or 'runs', error)}. Make room there.") from None
            raise SetupError(f"The run folder cannot be made: {error}") from None

    @classmethod
    def _take(cls, path: Path, existed: bool) -> "RunFolder":
        folder = cls(path, existed)
        try:
            # If two runs both found the folder empty, only one can create `logs`. It is private
            # until the logs have been masked.
            folder.logs.mkdir(0o700, parents=True)
        except FileExistsError:
            raise _in_use(path) from None
        if error := fullness(path, RESERVE_BYTES):
            folder.give_back()
            raise error
        return folder

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def give_back(self) -> None:
        """Undoes the claim for a run that never started, so that the same `--out` works again."""
        for folder in (self.logs, self.path / "prometheus") if self._existed else (self.path,):
            shutil.rmtree(folder, ignore_errors=True)
        for name in _WRITTEN_BEFORE_LOAD:
            with suppress(OSError):
                (self.path / name).unlink()


def _new_folder(name: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-{slug(name)}"
    Path("runs").mkdir(exist_ok=True)
    path, attempt = Path("runs", stem), 1
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        attempt += 1
        path = Path("runs", f"{stem}-{attempt}")


def check_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise _in_use(out)


def slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:60] or "run"


def _in_use(path: Path) -> SetupError:
    return SetupError(
        f"{path} already exists and is not an empty folder. A run never overwrites anything: "
        "name a new folder, or delete that one."
    )


def write_whole(path: Path, content: bytes) -> None:
    """Writes the file atomically. On OSError, `path` is unchanged."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(path: Path) -> None:
    """Some file systems report a full disk only on fsync."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def is_full(error: OSError) -> bool:
    return error.errno in _FULL


def fullness(folder: Path, needed_bytes: int = 64 << 10) -> OSError | None:
    """The error that a write in `folder` gets if the disk is full, or else None.

    Free space is only a hint: some file systems report none, and root may use more than is
    reported.
    """
    try:
        if shutil.disk_usage(folder).free < _LOW_BYTES:
            with tempfile.TemporaryFile(dir=folder) as trial:
                trial.write(os.urandom(needed_bytes))
    except OSError as error:
        return error if is_full(error) else None
    return None


def unwritable(folder: Path | str, error: OSError) -> str:
    """Says why the disk could not be written to. The caller adds the full stop."""
    why = os.strerror(error.errno) if error.errno else str(error)
    if is_full(error):
        return f"The disk that holds {folder} was full ({why})"
    return f"The disk that holds {folder} could not be written to ({why})"


@contextmanager
def needing_room(*folders: Path) -> Iterator[None]:
    """During set-up, turns a full disk into a SetupError, or adds it to one as a possible cause."""
    try:
        yield
    except _NoRoom:
        raise
    except (SetupError, OSError) as error:
        places = (*folders, Path(os.environ.get("TMPDIR") or "/tmp"))
        found = [(place, full) for place in places if (full := fullness(place))]
        if isinstance(error, OSError) and is_full(error):
            found.append((Path(error.filename or "the run's files"), error))
        if not found:
            raise
        why = unwritable(*found[0])
        if isinstance(error, SetupError):
            raise _NoRoom(*error.problems, f"{why}, which may be the cause.") from None
        raise _NoRoom(f"{why}, so the run did not start. This is not the target's fault.") from None


class _NoRoom(SetupError):
    """It already names the full disk, so an outer `needing_room` does not add that again."""
