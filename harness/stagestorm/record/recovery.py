"""Makes a whole recording of a run that was cut short, from its journal."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from stagestorm.errors import SetupError
from stagestorm.outcomes import Kind, Outcome
from stagestorm.record.disk import sync
from stagestorm.record.folder import RESERVE
from stagestorm.record.journal import JOURNAL, Journal
from stagestorm.record.manifest import Manifest, Outline
from stagestorm.record.problems import CoordinatorDied
from stagestorm.record.reader import Recording
from stagestorm.record.rows import Detail, RequestRow
from stagestorm.record.schema import TABLES
from stagestorm.record.writer import Floats, Ints, Writer, table_paths

Arrivals = Callable[[bytes], Iterable[tuple[Ints, Floats, Ints]]]
"""From a journal's schedule to the ids, due times and cases of all its requests, in chunks."""

# The journal is written to four times a second, so the load may have gone on a little after it.
_UNSEEN_S = 1.0
_UNRECORDED = Detail(Kind.CUT_SHORT.value, message="the run was cut short")


def recover(folder: Path, arrivals: Arrivals) -> Recording:
    """Opens any run. One that was cut short is made whole on disk, or failing that in memory."""
    if Manifest.load(folder).complete:
        return Recording.open(folder)
    try:
        with Journal(folder, "rb") as journal:
            # Its run, or another recovery, may have finished just before the lock was had.
            if (manifest := Manifest.load(folder)).complete:
                return Recording(folder, manifest)
            with suppress(OSError):
                return _on_disk(folder, manifest, journal, arrivals)
            held = {table: pa.BufferOutputStream() for table in TABLES}
            manifest = _replay(held, manifest, journal, arrivals)
            return Recording(folder, manifest, {t: file.getvalue() for t, file in held.items()})
    except BlockingIOError:
        raise SetupError(f"{folder} is in use: its run is still going, or being saved.") from None
    except FileNotFoundError:
        if Manifest.load(folder).complete:
            return Recording.open(folder)
        raise SetupError(f"{folder} is incomplete, and has no {JOURNAL} to recover from.") from None
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"{folder / JOURNAL} cannot be read: {error}") from None


def _on_disk(folder: Path, manifest: Manifest, journal: Journal, arrivals: Arrivals) -> Recording:
    """The journal goes last, so that this too can be cut short at any point and done again."""
    paths = table_paths(folder)
    for path in (folder / RESERVE, *paths.values()):
        path.unlink(missing_ok=True)
    try:
        manifest = _replay(folder, manifest, journal, arrivals)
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
    to: Path | Mapping[str, pa.NativeFile], manifest: Manifest, journal: Journal, arrivals: Arrivals
) -> Manifest:
    outline, schedule, until_s = manifest.plan, None, 0.0
    recorded = bytearray(0 if outline.closed_loop else outline.scheduled)
    with Writer(to, outline) as writer:
        for entry in journal.entries():
            schedule, outline = entry.schedule or schedule, entry.outline or outline
            writer.origin_s = entry.origin_at or writer.origin_s
            ids = [row.id for row in entry.requests]
            until_s = max(
                [until_s, entry.at_s, *(row.due_s for row in entry.requests if _sent(row))]
            )
            recorded += bytes(
                max(0, max(entry.scheduled, max(ids, default=-1) + 1) - len(recorded))
            )
            for request in ids:
                recorded[request] = True
            for table in TABLES:
                getattr(writer, table)(getattr(entry, table))
        missing = ~np.frombuffer(recorded, dtype=bool)
        if outline.closed_loop:
            outline = _ended_at(replace(outline, scheduled=len(recorded)), until_s)
            # When each of those in flight was due is not known.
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


def _sent(row: RequestRow) -> bool:
    return row.outcome is not Outcome.UNSENT


def _write_unended(writer: Writer, ids: Ints, due_s: Floats, case: Ints, until_s: float) -> None:
    """What may have been sent is `lost`. The rest is `unsent`."""
    maybe_sent = due_s <= until_s + _UNSEEN_S
    for outcome, own in ((Outcome.LOST, maybe_sent), (Outcome.UNSENT, ~maybe_sent)):
        if own.any():
            writer.unended(ids[own], due_s[own], case[own], outcome, _UNRECORDED)


def _ended_at(outline: Outline, until_s: float) -> Outline:
    """A closed loop has one phase, and no requests that were due after it stopped."""
    phase = replace(outline.phases[0], duration_s=min(outline.duration_s, until_s + 0.001))
    return replace(outline, windows=(phase, *outline.windows[1:]))
