"""The `journal` file, which holds the rows of a run in progress, and recovery of a run from it.

A Parquet file cannot be read until it is closed, so each batch of rows is also appended to the
journal. It is deleted once the tables are complete. Its layout is part of the format:

    512 bytes   why the run was cut short, if known, as JSON (format 1: text) padded with zeros
    frames      size, unpacked size and CRC-32 (little-endian, 4 bytes each), then a `JournalEntry`
                as MessagePack, packed with Zstandard. The CRC starts from the unpacked size.

The first part is reserved in advance, because the reason may be a full disk.
"""

import fcntl
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from stagestorm.errors import SetupError
from stagestorm.outcomes import Kind, Outcome
from stagestorm.record.folder import RESERVE, sync
from stagestorm.record.manifest import Manifest, Outline, with_fault_facts
from stagestorm.record.problems import CoordinatorDied, DiskFailed, Opaque, Reason
from stagestorm.record.reader import Recording
from stagestorm.record.rows import CallRow, Detail, EventRow, RequestRow, ResourceRow, StageRow
from stagestorm.record.tables import TABLES, Floats, Ints, Writer, table_paths

JOURNAL = "journal"

_REASON_BYTES = 512
_HEAD = struct.Struct("<III")

ScheduleReader = Callable[[bytes], Iterable[tuple[Ints, Floats, Ints]]]
"""Expands a journal's schedule into the ids, due times and cases of its requests, in chunks."""

# The journal is written to four times a second, so the load may have gone on a little after it.
_UNSEEN_S = 1.0
_UNRECORDED = Detail(Kind.CUT_SHORT.value, message="the run was cut short")


class JournalEntry(msgspec.Struct, omit_defaults=True):
    """What was new at one moment. An omitted field has not changed."""

    at_s: float = 0.0
    schedule: bytes | None = None
    """The encoded schedule, from which recovery works out the requests that have no row."""
    origin_at: float | None = None
    """The start of the load, on the clock of the rows' `at_s`."""
    outline: Outline | None = None
    scheduled: int = 0
    """In a closed loop, how many requests had been sent."""
    requests: Sequence[RequestRow] = ()
    stages: Sequence[StageRow] = ()
    events: Sequence[EventRow] = ()
    resources: Sequence[ResourceRow] = ()
    calls: Sequence[CallRow] = ()


class Journal:
    """The process that opens it holds its lock. The system frees that when that process ends."""

    def __init__(self, folder: Path, mode: str) -> None:
        """Raises BlockingIOError if another process has it open, or any other OSError."""
        self._path = folder / JOURNAL
        self._file = self._path.open(mode, buffering=0)
        self._codec = pa.Codec("zstd", compression_level=1)
        # The hook is for numpy's numbers.
        self._encoder = msgspec.msgpack.Encoder(enc_hook=lambda number: number.item())
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise
        except OSError:
            pass  # A file system with no locks must still be able to hold a run.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()

    def append(self, entry: JournalEntry) -> None:
        """Raises OSError. The last frame may then be incomplete, so append nothing more."""
        content = self._encoder.encode(entry)
        packed = self._codec.compress(content, asbytes=True)
        frame = _HEAD.pack(len(packed), len(content), zlib.crc32(packed, len(content))) + packed
        left = memoryview(frame if self._file.tell() else bytes(_REASON_BYTES) + frame)
        while left:
            left = left[self._file.write(left) :]

    def entries(self) -> Iterator[JournalEntry]:
        """Yields the entries up to the first damaged or incomplete frame."""
        decoder, file = msgspec.msgpack.Decoder(JournalEntry), self._file
        end = os.fstat(file.fileno()).st_size
        file.seek(_REASON_BYTES)
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            size, unpacked_size, checksum = _HEAD.unpack(head)
            if not 0 < size <= end - file.tell():
                return
            if zlib.crc32(packed := file.read(size), unpacked_size) != checksum:
                return
            content = self._codec.decompress(packed, unpacked_size, asbytes=True)
            if (entry := decoder.decode(content)).outline:
                stored = msgspec.msgpack.decode(content)["outline"]
                entry.outline = with_fault_facts(entry.outline, stored)
            yield entry

    def reason(self, run_format: int) -> Reason | None:
        content = os.pread(self._file.fileno(), _REASON_BYTES, 0).rstrip(b"\0")
        if content and run_format < 2:
            return Opaque(content.decode(errors="ignore"))
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(content, type=DiskFailed)
        return None

    def give_reason(self, reason: DiskFailed) -> None:
        with suppress(OSError):
            os.pwrite(self._file.fileno(), msgspec.json.encode(reason)[:_REASON_BYTES], 0)

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def recover(folder: Path, arrivals: ScheduleReader) -> Recording:
    """Opens any run. One that was cut short is first recovered on disk, or else in memory."""
    if Manifest.load(folder).complete:
        return Recording.open(folder)
    try:
        with Journal(folder, "rb") as journal:
            # The run, or another recovery, may have finished just before this took the lock.
            if (manifest := Manifest.load(folder)).complete:
                return Recording(folder, manifest)
            with suppress(OSError):
                return _on_disk(folder, manifest, journal, arrivals)
            writer = Writer(None, manifest.plan)
            manifest = _replay(writer, manifest, journal, arrivals)
            return Recording(folder, manifest, writer.in_memory())
    except BlockingIOError:
        raise SetupError(f"{folder} is in use: its run is still going, or being saved.") from None
    except FileNotFoundError:
        if Manifest.load(folder).complete:
            return Recording.open(folder)
        raise SetupError(f"{folder} is incomplete, and has no {JOURNAL} to recover from.") from None
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"{folder / JOURNAL} cannot be read: {error}") from None


def _on_disk(
    folder: Path, manifest: Manifest, journal: Journal, arrivals: ScheduleReader
) -> Recording:
    """Deletes the journal last, so that an interrupted recovery can be repeated."""
    paths = table_paths(folder)
    for path in (folder / RESERVE, *paths.values()):
        path.unlink(missing_ok=True)
    try:
        manifest = _replay(Writer(folder, manifest.plan), manifest, journal, arrivals)
        for path in paths.values():
            sync(path)
        manifest.save(folder)
    except OSError:
        for path in paths.values():
            path.unlink(missing_ok=True)
        raise
    with suppress(OSError):
        journal.delete()
    return Recording(folder, manifest)


def _replay(
    writer: Writer, manifest: Manifest, journal: Journal, arrivals: ScheduleReader
) -> Manifest:
    """Writes the journal's rows, and a row for each request that has none."""
    outline, schedule, until_s = manifest.plan, None, 0.0
    recorded = bytearray(0 if outline.closed_loop else outline.scheduled)
    with writer:
        for entry in journal.entries():
            schedule, outline = entry.schedule or schedule, entry.outline or outline
            writer.origin_s = entry.origin_at or writer.origin_s
            ids = [row.id for row in entry.requests]
            sent_s = [row.due_s for row in entry.requests if row.outcome is not Outcome.UNSENT]
            until_s = max(until_s, entry.at_s, *sent_s)
            size = max(len(recorded), entry.scheduled, max(ids, default=-1) + 1)
            recorded += bytes(size - len(recorded))
            for request in ids:
                recorded[request] = True
            for table in TABLES:
                getattr(writer, table)(getattr(entry, table))
        missing = ~np.frombuffer(recorded, dtype=bool)
        if outline.closed_loop:
            outline = _ended_at(replace(outline, scheduled=len(recorded)), until_s)
            # The due times of the requests in flight are not known.
            lost = np.flatnonzero(missing)
            due_s = np.full(len(lost), outline.duration_s - 1e-6)
            writer.unended(lost, due_s, np.zeros_like(lost), Outcome.LOST, _UNRECORDED)
        elif schedule is None:
            raise msgspec.DecodeError("its beginning is damaged")
        else:
            for requests, due_s, case in arrivals(schedule):
                own = missing[requests]
                _write_unended(writer, requests[own], due_s[own], case[own], until_s)
    reason = journal.reason(manifest.format) or CoordinatorDied(until_s)
    return replace(manifest, plan=outline, complete=True, cut_short=reason)


def _write_unended(writer: Writer, ids: Ints, due_s: Floats, case: Ints, until_s: float) -> None:
    """A request that may have been sent is `lost`. The rest are `unsent`."""
    maybe_sent = due_s <= until_s + _UNSEEN_S
    for outcome, own in ((Outcome.LOST, maybe_sent), (Outcome.UNSENT, ~maybe_sent)):
        if own.any():
            writer.unended(ids[own], due_s[own], case[own], outcome, _UNRECORDED)


def _ended_at(outline: Outline, until_s: float) -> Outline:
    """Shortens a closed loop's only phase to the time that it ran."""
    phase = replace(outline.phases[0], duration_s=min(outline.duration_s, until_s + 0.001))
    return replace(outline, windows=(phase, *outline.windows[1:]))
