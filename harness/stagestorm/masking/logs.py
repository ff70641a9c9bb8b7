"""A run's logs are private from their creation until they have been masked."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from stagestorm.masking.secrets import Secrets
from stagestorm.masking.shapes import PRIVATE_KEY_END, PRIVATE_KEY_START

_CHUNK_BYTES = 1 << 18
_MAX_KEY_BYTES = 1 << 14


def mask_logs(logs: Path, secrets: Secrets) -> None:
    """Then they are as readable as any new file would be. Nothing may still be writing to them."""
    os.umask(umask := os.umask(0o077))
    for log in sorted(logs.glob("*.log")):
        try:
            _mask_in_place(log, secrets)
        except OSError:
            log.unlink(missing_ok=True)  # It may hold a secret.
        else:
            _open_up(log, 0o666 & ~umask)
    _open_up(logs, 0o777 & ~umask)


def _open_up(path: Path, mode: int) -> None:
    # Some file systems have no modes to change.
    with suppress(OSError):
        path.chmod(path.stat().st_mode | mode)


def _mask_in_place(log: Path, secrets: Secrets) -> None:
    """A copy would need room, and the log may be what filled the disk."""
    with log.open("rb") as source, log.open("rb+") as copy:
        waiting = b""
        for text in _chunks(source):
            masked = secrets.mask(text.decode(errors="surrogateescape"))
            waiting += masked.encode(errors="surrogateescape")
            # A mask may be longer than its secret, and must not overwrite what is still unread.
            room = source.tell() - copy.tell()
            copy.write(waiting[:room])
            waiting = waiting[room:]
        copy.write(waiting)
        copy.truncate()


def _chunks(log: BinaryIO) -> Iterator[bytes]:
    """Of whole lines, and never ending within a private key."""
    while text := log.read(_CHUNK_BYTES) + log.readline():
        while PRIVATE_KEY_START.search(PRIVATE_KEY_END.split(text[-_MAX_KEY_BYTES:])[-1]):
            if len(text) > 2 * _CHUNK_BYTES or not (line := log.readline()):
                break
            text += line
        yield text
