"""The case store: a run's cases in one file, which every actor reads one case at a time.

So a request names its case by number, a large payload never crosses a socket, and an actor's
memory does not grow with the number of cases.
"""

import json
import mmap
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from stagestorm.plan.cases import Case

_MAX_CACHED_CASES = 4096
_MAX_CACHED_BYTES = 16 * 1024


def write_case_store(path: Path, cases: Iterable[Any]) -> None:
    """`cases` are valid, and written as in a plan. Their offsets go in a second file."""
    offsets = array("q", [0])
    with path.open("wb") as file:
        for case in cases:
            offsets.append(offsets[-1] + file.write(json.dumps(case).encode()))
    path.with_suffix(".offsets").write_bytes(offsets.tobytes())


class CaseStore(Sequence[Case]):
    def __init__(self, path: Path) -> None:
        self._offsets = array("q", path.with_suffix(".offsets").read_bytes())
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._cached = lru_cache(_MAX_CACHED_CASES)(self._read)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Case:  # type: ignore[override]  # Nothing slices it.
        start, end = self._offsets[index], self._offsets[index + 1]
        return (self._cached if end - start <= _MAX_CACHED_BYTES else self._read)(start, end)

    def mentions(self, word: str) -> bool:
        """Whether any case has this key or text. It is far quicker than reading the cases."""
        return self._data.find(json.dumps(word).encode(), 0) >= 0

    def _read(self, start: int, end: int) -> Case:
        return Case.model_validate(json.loads(self._data[start:end]))
