"""A column of labels in one row group, as small numbers."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class Labels(NamedTuple):
    codes: NDArray[np.int32]
    """Indexes into `names`."""
    names: list[Any]
    """The last is None, for null."""

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> "Labels":
        labels = column.combine_chunks().dictionary_encode()
        names, codes = labels.dictionary.to_pylist(), labels.indices
        codes = codes.fill_null(len(names)) if codes.null_count else codes
        return cls(codes.to_numpy(), [*names, None])

    def among(self, values: Collection[object]) -> NDArray[np.bool_]:
        return np.array([name in values for name in self.names]).take(self.codes)

    def counts(self, rows: NDArray[Any] | slice = slice(None)) -> dict[Any, int]:
        """Of the labels that these rows have. Null is not one."""
        counts = np.bincount(self.codes[rows]).tolist()
        return {name: n for name, n in zip(self.names[:-1], counts, strict=False) if n}
