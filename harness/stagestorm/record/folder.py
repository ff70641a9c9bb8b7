"""Claims a new run folder, and never one that holds anything."""

import itertools
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from stagestorm.errors import SetupError
from stagestorm.record.disk import fullness, is_full, unwritable

RESERVE = ".reserve"
"""Room that is set aside while a run goes, so that it can be finished on a full disk."""
# Enough for the reports, and for the rows that the tables had not yet been given room for.
RESERVE_BYTES = 4 << 20
_WRITTEN_BEFORE_LOAD = ("run.json", "plan.yaml", "command.txt", "journal")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    _existed: bool

    @classmethod
    def claim(cls, name: str, out: Path | None) -> "RunFolder":
        """`out` if it is absent or empty; without it, `runs/<time>-<name>`."""
        try:
            if out is not None:
                check_unused(out)
                return cls._take(out, out.exists())
            stem = f"{datetime.now():%Y%m%d-%H%M%S}-{slug(name)}"
            Path("runs").mkdir(exist_ok=True)
            for attempt in itertools.count(1):
                path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
                try:
                    path.mkdir()
                except FileExistsError:
                    continue
                return cls._take(path, existed=False)
        except OSError as error:
            if is_full(error):
                raise SetupError(f"{unwritable(out or 'runs', error)}. Make room there.") from None
            raise SetupError(f"The run folder cannot be made: {error}") from None
        raise AssertionError("unreachable")

    @classmethod
    def _take(cls, path: Path, existed: bool) -> "RunFolder":
        folder = cls(path, existed)
        try:
            # Of two runs that both found the folder empty, only one can make this. It is private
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
        """Undo the claim for a run that never started, so that the same `--out` works again."""
        for folder in (self.logs, self.path / "prometheus") if self._existed else (self.path,):
            shutil.rmtree(folder, ignore_errors=True)
        for name in _WRITTEN_BEFORE_LOAD:
            with suppress(OSError):
                (self.path / name).unlink()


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
