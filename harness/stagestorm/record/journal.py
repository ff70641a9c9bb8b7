"""`journal`: every row of a run in progress, in a form that survives the death of its writer.

A Parquet file cannot be read until it is closed, so each batch of rows is also appended here as
it arrives. The journal is deleted once the tables are whole. Its layout is part of the format:

    512 bytes   why the run was cut short, if known, as JSON (format 1: text) padded with zeros
    frames      size, unpacked size and CRC-32 (little-endian, 4 bytes each), then an `Entry`
                as MessagePack, packed with Zstandard

The first part is set aside beforehand, since the reason may be that there is no room for it.
"""

import fcntl
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
import pyarrow as pa

from stagestorm.record.manifest import Outline
from stagestorm.record.problems import DiskFailed, Opaque, Reason
from stagestorm.record.rows import CallRow, EventRow, RequestRow, ResourceRow, StageRow

JOURNAL = "journal"

_REASON_BYTES = 512
_HEAD = struct.Struct("<III")


class Entry(msgspec.Struct, omit_defaults=True):
    """What became known at one moment. What it leaves out has not changed."""

    at_s: float = 0.0
    schedule: bytes | None = None
    """All that it takes to work out the requests that have no row."""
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
    """Whoever has it open holds its lock, which the system frees however that process ends."""

    def __init__(self, folder: Path, mode: str) -> None:
        """Raises BlockingIOError if another has it open, and any other OSError."""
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

    def append(self, entry: Entry) -> None:
        """Raises OSError. It may then have left a torn frame, so nothing more can be appended."""
        content = self._encoder.encode(entry)
        packed = self._codec.compress(content, asbytes=True)
        frame = _HEAD.pack(len(packed), len(content), _checksum(len(content), packed)) + packed
        left = memoryview(frame if self._file.tell() else bytes(_REASON_BYTES) + frame)
        while left:
            left = left[self._file.write(left) :]

    def entries(self) -> Iterator[Entry]:
        """Up to the first frame that is not whole."""
        decoder, file = msgspec.msgpack.Decoder(Entry), self._file
        end = os.fstat(file.fileno()).st_size
        file.seek(_REASON_BYTES)
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            size, unpacked_size, checksum = _HEAD.unpack(head)
            if not 0 < size <= end - file.tell():
                return
            if _checksum(unpacked_size, packed := file.read(size)) != checksum:
                return
            yield decoder.decode(self._codec.decompress(packed, unpacked_size, asbytes=True))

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


def _checksum(unpacked_size: int, packed: bytes) -> int:
    return zlib.crc32(packed, unpacked_size)
