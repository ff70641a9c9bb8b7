"""Writing to a disk that may fill, and saying so when it has."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stagestorm.errors import SetupError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOW_BYTES = 16 << 20


def write_whole(path: Path, content: bytes) -> None:
    """Raises OSError, and then leaves `path` as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None


def sync(path: Path) -> None:
    """Some file systems tell only now that there was no room."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def is_full(error: OSError) -> bool:
    return error.errno in _FULL


def fullness(folder: Path, needed_bytes: int = 64 << 10) -> OSError | None:
    """The error that a write there gets, if the disk is full.

    The free space is only a hint: some file systems report none, and root may use more than that.
    """
    try:
        if shutil.disk_usage(folder).free < _LOW_BYTES:
            with tempfile.TemporaryFile(dir=folder) as trial:
                trial.write(os.urandom(needed_bytes))
    except OSError as error:
        return error if is_full(error) else None
    return None


def unwritable(folder: Path | str, error: OSError) -> str:
    """A clause that starts with a capital and has no full stop."""
    why = os.strerror(error.errno) if error.errno else str(error)
    if is_full(error):
        return f"The disk that holds {folder} was full ({why})"
    return f"The disk that holds {folder} could not be written to ({why})"


@contextmanager
def needing_room(*folders: Path) -> Iterator[None]:
    """For set-up. A full disk becomes a SetupError, or is added to one that it may have caused."""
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
        said = f"{unwritable(*found[0])}, so the run did not start. This is not the target's fault."
        if isinstance(error, SetupError):
            hint = f"{unwritable(*found[0])}, which may be the cause."
            raise _NoRoom(*error.problems, hint) from None
        raise _NoRoom(said) from None


class _NoRoom(SetupError):
    pass
