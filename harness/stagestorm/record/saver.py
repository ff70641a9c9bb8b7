"""Saves a run as it goes, so that neither a kill nor a full disk loses what was recorded."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from stagestorm.record.folder import RESERVE, RESERVE_BYTES, fullness, sync
from stagestorm.record.journal import Journal, JournalEntry
from stagestorm.record.manifest import Manifest, Outline
from stagestorm.record.problems import DiskFailed
from stagestorm.record.rows import Sink
from stagestorm.record.tables import Writer, table_paths

_EVERY_S = 0.25
_MAX_PATH_BYTES = 300


class Saver(Sink):
    """Entering it may raise OSError. After that, a failed write stops the run instead.

    No row is saved after a failed write, because a target's behaviour on a full disk is no
    evidence.
    """

    def __init__(self, folder: Path, manifest: Manifest, schedule: bytes, scratch: Path) -> None:
        """It also watches the disk of `scratch`, where the run's services keep their data."""
        self.cut_short: DiskFailed | None = None
        self._folder = folder
        self._manifest = manifest
        self._schedule = schedule
        self._scratch = scratch
        self._origin_at = 0.0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._journal = stack.enter_context(Journal(self._folder, "xb+"))
            self._journal.append(JournalEntry(schedule=self._schedule))
            stack.callback(self._release_reserve)
            # The bytes are random, because a file system may compress them.
            (self._folder / RESERVE).write_bytes(os.urandom(RESERVE_BYTES))
            self._writer = Writer(self._folder, self._manifest.plan).__enter__()
            stack.callback(self._writer.abandon)
            self._manifest.save(self._folder)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def begin(self, origin_at: float) -> None:
        self._origin_at = self._writer.origin_s = origin_at
        self._append(origin_at=origin_at)

    async def watch(self, outline: Callable[[], Outline], stop: asyncio.Event) -> None:
        """Stops the run once it cannot be saved. A closed loop's outline grows as it runs."""
        known = self._manifest.plan
        while not self.cut_short:
            now = outline()
            changed = replace(now, scheduled=known.scheduled) != known
            self._append(outline=now if changed else None, scheduled=now.scheduled)
            known = now
            self._check_room()
            await asyncio.sleep(_EVERY_S)
        stop.set()

    def finish(self, manifest: Manifest) -> None:
        """Completes the folder. If that fails, it leaves the journal for recovery."""
        self._check_room()
        self._release_reserve()
        if not self.cut_short:
            with self._stopping_on_error():
                self._writer.close()
                for path in table_paths(self._folder).values():
                    sync(path)
                replace(manifest, complete=True).save(self._folder)
                self._manifest = replace(manifest, complete=True)
                self._journal.delete()
        if not self._manifest.complete:
            self._writer.abandon()
            with suppress(OSError):
                replace(manifest, complete=False).save(self._folder)

    def add(self, table: str, rows: Sequence[Any]) -> None:
        self._append(**{table: rows})
        if self._saving:
            with self._stopping_on_error():
                getattr(self._writer, table)(rows)

    def _append(self, **changes: Any) -> None:
        if self._saving:
            with self._stopping_on_error():
                self._journal.append(JournalEntry(self._elapsed_s, **changes))

    @property
    def _saving(self) -> bool:
        return not (self.cut_short or self._manifest.complete)

    @property
    def _elapsed_s(self) -> float:
        return max(0.0, time.monotonic() - self._origin_at) if self._origin_at else 0.0

    def _check_room(self) -> None:
        """The journal's small writes may still fit in its last block when the disk is full."""
        for folder in (self._folder, self._scratch):
            if self._saving and (error := fullness(folder)):
                self._fail(folder, error)

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fail(self._folder, error)

    def _fail(self, folder: Path, error: OSError) -> None:
        reason = DiskFailed(round(self._elapsed_s, 1), error.errno, error.strerror or str(error))
        if folder == self._folder:
            self.cut_short = replace(reason, huge_log=self._huge_log())
        else:
            # It must fit in the journal's first part.
            name = os.fsencode(folder.parent)[:_MAX_PATH_BYTES].decode(errors="ignore")
            self.cut_short = replace(reason, folder=name)
        self._journal.give_reason(self.cut_short)

    def _huge_log(self) -> tuple[str, int] | None:
        with suppress(OSError, ValueError):
            sizes = {p: p.stat().st_size for p in self._folder.rglob("*") if p.is_file()}
            largest = max(sizes, key=sizes.__getitem__)
            if largest.suffix == ".log" and sizes[largest] > sum(sizes.values()) / 2:
                return largest.name, sizes[largest]
        return None

    def _release_reserve(self) -> None:
        with suppress(OSError):
            (self._folder / RESERVE).unlink()
