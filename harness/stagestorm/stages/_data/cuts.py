"""Decides where a payload is cut. It works on offsets, so nothing is copied."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from stagestorm.stages._data.chunk import Data, Format

Strategy = Literal["fixed", "semantic", "recursive", "hierarchical"]

Levels = Sequence[Sequence[Any]]
"""Separators, of the payload's own type. Those in one level are as good as each other."""

# The last three are the full stop, exclamation mark and question mark of Chinese and Japanese.
_SENTENCE = (". ", "! ", "? ", ".\n", "!\n", "?\n", '." ', "\u3002", "\uff01", "\uff1f")
_PARAGRAPH, _LINE, _WORD = ("\n\n", "\r\n\r\n"), ("\n",), (" ", "\t")
_SEMANTIC = {"text": (_PARAGRAPH + _SENTENCE, _LINE + _WORD), "json": (("},", "],"), (",",))}
_RECURSIVE = {"text": (_PARAGRAPH, _LINE, _SENTENCE, _WORD), "json": (("},",), ("],",), (",",))}


class ChunkSpan(NamedTuple):
    start: int
    end: int
    overlap: int


def levels_for(strategy: Strategy, format: Format) -> Levels:
    if strategy == "fixed":
        return ()
    table = _SEMANTIC if strategy == "semantic" else _RECURSIVE
    if format == "binary":
        return [[separator.encode() for separator in level] for level in table["text"]]
    return table[format]


def spans(
    payload: Data, start: int, stop: int, size: int, overlap: int, levels: Levels
) -> Iterator[ChunkSpan]:
    """Covers `payload[start:stop]`. For every span, `overlap < end - start <= size` but a lone one.

    So each holds something new, and each but the first repeats exactly `overlap` of the last.
    """
    repeated = 0
    while start + size < stop:
        end = _last_boundary(payload, start + overlap, start + size, levels)
        yield ChunkSpan(start, end, repeated)
        start, repeated = end - overlap, overlap
    if start < stop:
        yield ChunkSpan(start, stop, repeated)


def _last_boundary(payload: Data, after: int, limit: int, levels: Levels) -> int:
    """The end of the last separator of the best level that has one, or else `limit`."""
    for level in levels:
        best = after
        for separator in level:
            # One that begins before `best` may still end after it.
            found = payload.rfind(separator, max(0, best - len(separator) + 1), limit)
            if found >= 0:
                best = found + len(separator)
        if best > after:
            return best
    return limit
