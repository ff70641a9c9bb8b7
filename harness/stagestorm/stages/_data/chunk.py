"""A piece of a payload, and what it takes to tell that all the pieces came back unharmed."""

import asyncio
import hashlib
import zlib
from dataclasses import dataclass
from typing import Literal

Data = str | bytes
Format = Literal["text", "json", "binary"]

CHUNKS_A_TURN = 256
"""How many chunks a stage handles before it lets other runs have the event loop."""

_HASHED_AT_ONCE = 1 << 16
_HASHED_A_TURN = 1 << 20


@dataclass(frozen=True, slots=True)
class Chunk:
    """`data` is `payload[start : start + len(data)]`."""

    index: int
    start: int
    overlap: int
    """How much of the beginning of `data` repeats the end of the chunk before."""
    data: Data
    checksum: int
    parent: int | None = None
    """With the hierarchical strategy, an index into the stage's `parents`."""


@dataclass(frozen=True, slots=True)
class ChunkManifest:
    """Apart from the chunks, so that the loss of the last one, or of all, still shows."""

    format: Format
    size: int
    count: int
    checksum: str
    """The SHA-256 of the payload, in hex. Text is hashed as UTF-8."""


def chunk_checksum(payload_checksum: str, index: int, start: int, overlap: int, data: Data) -> int:
    """Covers the chunk's place too, so a renumbered one, or another payload's, does not pass."""
    place = f"{payload_checksum} {index} {start} {overlap}".encode()
    return zlib.crc32(_encoded(data), zlib.crc32(place))


async def payload_checksum(payload: Data) -> str:
    # In slices, since encoding the whole text would hold a second copy of it.
    digest = hashlib.sha256()
    for start in range(0, len(payload), _HASHED_AT_ONCE):
        if start and start % _HASHED_A_TURN == 0:
            await asyncio.sleep(0)
        digest.update(_encoded(payload[start : start + _HASHED_AT_ONCE]))
    return digest.hexdigest()


def _encoded(data: Data) -> bytes:
    return data.encode(errors="surrogatepass") if isinstance(data, str) else data
