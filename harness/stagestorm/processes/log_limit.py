"""Keeps a process that floods its log from filling the disk."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from stagestorm.masking.shapes import after_cut

MAX_BYTES = 64 * 2**20
_KEPT_BYTES = 4 * 2**20
_EVERY_S = 0.5
_NOTE = b"[Stagestorm left out lines here, as the log was growing too large.]\n"


async def limit_logs(folder: Path) -> NoReturn:
    while True:
        await asyncio.to_thread(trim_logs, folder)
        await asyncio.sleep(_EVERY_S)


def trim_logs(folder: Path, most_bytes: int = MAX_BYTES, kept_bytes: int = _KEPT_BYTES) -> None:
    """Keeps a long log's start and end. Its writers append, so they follow the new end."""
    for log in folder.glob("*.log"):
        with suppress(OSError):
            if log.stat().st_size > most_bytes:
                _trim(log, kept_bytes)


def _trim(log: Path, kept_bytes: int) -> None:
    # Whole lines only: half of a secret would not be found and masked.
    with log.open("rb") as file:
        head_bytes = file.read(kept_bytes).partition(_NOTE)[0].rfind(b"\n") + 1
        file.seek(-kept_bytes, os.SEEK_END)
        tail = after_cut(file.read(kept_bytes))
    os.truncate(log, head_bytes)
    with log.open("ab") as file:
        file.write(_NOTE + tail[: tail.rfind(b"\n") + 1])
