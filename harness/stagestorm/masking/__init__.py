"""Keeps keys and passwords out of everything that is saved or shown: text, plans and logs."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self
from urllib.parse import quote, quote_plus, unquote

from stagestorm.masking.finding import (
    basic_credentials,
    env_file_variables,
    in_settings,
    in_variables,
)
from stagestorm.masking.learned import VARIABLE, Learned
from stagestorm.masking.names import is_common, is_secret, is_secret_name, looks_random
from stagestorm.masking.shapes import MASK, PRIVATE_KEY_END, PRIVATE_KEY_START, mask_shapes

__all__ = ["MASK", "Secrets", "basic_credentials", "is_secret_name", "mask_logs"]

# Masking every `1` or `on` in a log would destroy it, and hide nothing worth hiding.
_MIN_LENGTH = 4
_MIN_LINE = 16
# This many characters are enough to recognise any well-known shape.
_MIN_MARGIN = 300
_NAME = re.compile(r"[\w.-]{1,100}")

# Searching a text for each of thousands of tokens would be slow. So after the first few, a value is
# indexed by 8 overlapping slices of 8 characters. When a text that contains the value is cut into
# pieces of 8, one of the pieces is one of those slices.
_MAX_LISTED = 64
_SLICE = 8
_PIECES = re.compile(rf"(?s).{{{_SLICE}}}")

_CHUNK_BYTES = 1 << 18
_MAX_KEY_BYTES = 1 << 14


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values: dict[str, None] = {}
        self._listed: list[str] = []
        self._indexed: dict[str, list[str]] = {}
        self._longest = 0
        self._followed: list[Learned] = []
        self.add(values)

    @classmethod
    def find(
        cls, settings: Any, environment: Mapping[str, str], folders: Iterable[str] = ()
    ) -> Self:
        """Finds the secrets in a plan's settings, an environment, and the folders' `.env` files."""
        return cls(
            [
                *in_settings(settings),
                *in_variables(environment.items()),
                *in_variables(env_file_variables(folders), by_looks=True),
            ]
        )

    @classmethod
    def of_run(cls, values: Iterable[str]) -> Self:
        """For a run's child process: these values, and any that the run's processes learn."""
        secrets = cls(values)
        if path := os.environ.get(VARIABLE):
            secrets._followed.append(Learned(Path(path)))
        return secrets

    @contextmanager
    def following(self, path: Path) -> Iterator[None]:
        """Inside the block, it also masks what is written to that file of learned secrets."""
        self._followed.append(learned := Learned(path))
        try:
            yield
        finally:
            self._catch_up()
            self._followed.remove(learned)

    @property
    def environment(self) -> dict[str, str]:
        """The variable that points another process to the file of learned secrets."""
        return {VARIABLE: str(self._followed[-1].path)} if self._followed else {}

    @property
    def values(self) -> list[str]:
        self._catch_up()
        return list(self._values)

    def add(self, values: Iterable[str]) -> None:
        for value in values:
            if len(value) >= _MIN_LENGTH and not is_common(value) and value not in self._values:
                for spelling in _spellings(value):
                    self._remember(spelling)
                self._values[value] = None

    def mask(self, text: str) -> str:
        self._catch_up()
        return self._mask(text)

    def mask_setting(self, name: object, value: Any, *, by_name: bool = True) -> Any:
        """Masks one scalar of a plan. With `by_name`, a secret's key hides even a short value."""
        if by_name and isinstance(value, str | int) and is_secret(str(name), str(value)):
            return MASK
        if isinstance(value, str):
            return self.mask(value)
        # An unquoted ${VAR} that holds only digits has become a number.
        return MASK if isinstance(value, int) and str(value) in self._values else value

    def excerpt(self, text: str, limit: int = 500) -> str:
        """The start of `text`, safe to save. It masks before it cuts, so no half key is left."""
        self._catch_up()
        # Masking shortens a text, so read on until the unread part is a margin past the limit.
        margin = max(self._longest, _MIN_MARGIN)
        size = limit + margin
        while len(masked := self._mask(text[:size])) < limit + margin and size < len(text):
            size *= 2
        cut = masked[:limit] + "…" if len(masked) > limit else masked
        return cut.encode(errors="backslashreplace").decode()

    def name(self, text: str, limit: int = 500) -> str:
        """Like `excerpt`, for a name that verdicts depend on, such as a route or an error kind.

        A plain name is kept, even if it equals or contains a password.
        """
        is_plain = _NAME.fullmatch(text) and not looks_random(text)
        return text if is_plain else self.excerpt(text, limit)

    def _catch_up(self) -> None:
        for learned in self._followed:
            learned.read(self.add)

    def _remember(self, spelling: str) -> None:
        self._longest = max(self._longest, len(spelling))
        if len(self._listed) < _MAX_LISTED or len(spelling) < 2 * _SLICE - 1:
            self._listed.append(spelling)
            return
        # Take the slices from the middle, as tokens of one kind often start or end alike.
        first = (len(spelling) - 2 * _SLICE + 1) // 2
        for start in range(first, first + _SLICE):
            self._indexed.setdefault(spelling[start : start + _SLICE], []).append(spelling)

    def _mask(self, text: str) -> str:
        found = [value for value in self._listed if value in text]
        if self._indexed:
            pieces = self._indexed.keys() & _PIECES.findall(text)
            found += {value for piece in pieces for value in self._indexed[piece]}
        for value in sorted(found, key=len, reverse=True):
            text = text.replace(value, MASK)
        return mask_shapes(text)


def _spellings(value: str) -> set[str]:
    """The value as it is, URL-encoded, quoted as in a message, and line by line."""
    quoted = (repr(value), json.dumps(value), json.dumps(value, ensure_ascii=False))
    in_url = (spell(value, safe="", errors="replace") for spell in (quote, quote_plus))
    # Some servers' JSON escapes every slash.
    slashed = json.dumps(value).replace("/", "\\/")
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= _MIN_LINE]
    return {value, *in_url, unquote(value), *lines, *(text[1:-1] for text in (*quoted, slashed))}


def mask_logs(logs: Path, secrets: Secrets) -> None:
    """Masks a run's logs, which are private until then, and gives them the usual permissions.

    No process may still be writing to them.
    """
    os.umask(umask := os.umask(0o077))
    for log in sorted(logs.glob("*.log")):
        try:
            _mask_in_place(log, secrets)
        except OSError:
            log.unlink(missing_ok=True)  # It may hold a secret.
        else:
            _make_readable(log, 0o666 & ~umask)
    _make_readable(logs, 0o777 & ~umask)


def _make_readable(path: Path, mode: int) -> None:
    # Some file systems have no modes to change.
    with suppress(OSError):
        path.chmod(path.stat().st_mode | mode)


def _mask_in_place(log: Path, secrets: Secrets) -> None:
    """A copy would need disk space, and this log may have filled the disk."""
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
    """Yields whole lines in chunks. No chunk ends inside a private key."""
    while text := log.read(_CHUNK_BYTES) + log.readline():
        while PRIVATE_KEY_START.search(PRIVATE_KEY_END.split(text[-_MAX_KEY_BYTES:])[-1]):
            if len(text) > 2 * _CHUNK_BYTES or not (line := log.readline()):
                break
            text += line
        yield text
