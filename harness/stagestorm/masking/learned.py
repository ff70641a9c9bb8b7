"""The private file through which a run's processes share the secrets that they learn.

Each line is JSON: a secret, or the name and value of a variable that the user's code loaded. A
writer appends a value before it is used, and a reader checks the file before it masks each text. So
a learned secret is always known by the time that a row could contain it.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from stagestorm.masking import finding
from stagestorm.masking.names import may_hold_a_secret
from stagestorm.masking.shapes import MASK, mask_shapes

VARIABLE = "STAGESTORM_SECRETS"
FILE = "learned.secrets"

# A client may send a new token with each request. Each header of each dependency has its own limit,
# so such tokens leave room for a key that first appears late in the run.
_MAX_BYTES_PER_HEADER = 2**17
_MAX_BYTES = 2**20
_MIN_BYTES_PER_VALUE = 64


class Learned:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._name = os.fspath(path)
        self._read_bytes = 0

    def read(self, take: Callable[[Iterable[str]], None]) -> None:
        """Passes the new secrets to `take`. Two threads may repeat one, but neither misses any."""
        start = self._read_bytes
        try:
            if os.stat(self._name).st_size <= start:  # noqa: PTH116
                return
            with self.path.open("rb") as file:
                file.seek(start)
                whole, newline, _ = file.read().rpartition(b"\n")
        except OSError:
            return
        take(secret for line in whole.splitlines() for secret in _secrets_of(line))
        self._read_bytes = start + len(whole) + len(newline)

    def write(self, secrets: Iterable[str]) -> None:
        if lines := "".join(f"{json.dumps(secret)}\n" for secret in secrets):
            with suppress(OSError), self.path.open("ab", buffering=0) as file:
                file.write(lines.encode())


def _secrets_of(line: bytes) -> Iterator[str]:
    # A full disk may have torn a line.
    with suppress(ValueError):
        entry = json.loads(line)
        yield from (
            [entry] if isinstance(entry, str) else finding.in_variables([entry], by_looks=True)
        )


class HeaderWatch:
    """Learns the credentials in the headers that a proxy passes on."""

    def __init__(self) -> None:
        path = os.environ.get(VARIABLE)
        self._learned = Learned(Path(path)) if path else None
        self._harmless: set[bytes] = set()
        self._seen: set[bytes] = set()
        self._spent: Counter[tuple[str, bytes]] = Counter()
        self._spent_in_all = 0

    def see(self, dependency: str, headers: Mapping[bytes, bytes]) -> None:
        """Call it before the message is passed on. The names are in lower case."""
        for name in headers.keys() - self._harmless:
            if (value := headers[name]) not in self._seen:
                self._learn(dependency, name, value)

    def _learn(self, dependency: str, name: bytes, value: bytes) -> None:
        if not self._learned or self._spent_in_all >= _MAX_BYTES:
            return
        if not may_hold_a_secret(name.decode("latin-1")):
            self._harmless.add(name)
            self._spent_in_all += _MIN_BYTES_PER_VALUE
        elif self._spent[dependency, name] < _MAX_BYTES_PER_HEADER:
            self._seen.add(value)
            self._spent[dependency, name] += (cost := max(len(value), _MIN_BYTES_PER_VALUE))
            self._spent_in_all += cost
            found = finding.in_header(name.decode("latin-1"), value.decode(errors="replace"))
            self._learned.write(secret for secret in set(found) if mask_shapes(secret) != MASK)
