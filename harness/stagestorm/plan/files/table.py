"""Finds the header and the separator of a CSV or TSV file, and reads the rows below."""

import csv
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from stagestorm.plan.files.remarks import Remarks, quote
from stagestorm.plan.textfile import each_line

MAX_TITLE_LINES = 100
MAX_COLUMNS = 10_000

# Under a header of one column nothing separates, so `Hello, you` and `0,5` each stay one cell.
# Text never holds a NUL.
_NO_SEPARATOR = "\0"
_SEPARATORS = (_NO_SEPARATOR, "\t", ";", ",", "|")
_DECLARED = re.compile(r'\s*"?sep=(.)"?[ ,;\t]*\n', re.IGNORECASE)
_MAX_CELL = 2**31 - 1


@dataclass(frozen=True)
class Table:
    header: list[str]
    line: int
    separator: str
    rows: Iterator[tuple[int, list[str]]]
    """Each row that is not blank, after its line. It is as wide as the header."""


@dataclass(frozen=True)
class _Split:
    line: int
    separator: str
    cells: list[str]

    @property
    def width(self) -> tuple[int, int]:
        return sum(map(bool, self.cells)), len(self.cells)


def read_table(text: str, is_header: Callable[[list[str]], bool], remarks: Remarks) -> Table:
    """If no row passes `is_header` the widest is taken, so the caller can say what it lacks."""
    # The module's own limit, 128 KiB, is less than a long prompt. The file's size is the bound.
    csv.field_size_limit(_MAX_CELL)
    declared = _DECLARED.match(text)
    first = declared[0].count("\n") if declared else 0
    separators = (declared[1],) if declared else _SEPARATORS
    top = islice(enumerate(each_line(text), 1), first, MAX_TITLE_LINES + 1)
    splits = (_split(number, line, separators) for number, line in top)
    filled = [split for split in splits if any(split.cells)]
    if not filled:
        raise remarks.refusal(f"has no header in its first {MAX_TITLE_LINES} lines.")
    header = _header(filled, is_header)
    if len(header.cells) > MAX_COLUMNS:
        raise remarks.refusal(f"has more than the limit of {MAX_COLUMNS:,} columns.", header.line)
    titles = [split.line for split in filled if split.line < header.line]
    remarks.note_lines("Text above the header was skipped", titles)
    return Table(header.cells, header.line, header.separator, _rows(text, header, remarks))


def is_total(row: list[str]) -> bool:
    """Whether the row is a spreadsheet's sum of the rows above it."""
    label, *others = filter(None, row)
    is_sum = bool(others) and all(re.fullmatch(r"-?\d[\d.,'\s]*", cell) for cell in others)
    return is_sum and label.lower().rstrip(":") in ("total", "totals", "grand total", "sum")


def _split(number: int, line: str, separators: tuple[str, ...]) -> _Split:
    """The line, cut by whichever separator gives the most cells."""
    best = _Split(number, separators[0], [line.strip()])
    for separator in separators:
        with suppress(csv.Error, ValueError):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if len(cells) > len(best.cells) or separator == separators[0]:
                best = _Split(number, separator, [cell.strip() for cell in cells])
    return best


def _header(splits: list[_Split], is_header: Callable[[list[str]], bool]) -> _Split:
    for index, split in enumerate(splits):
        if not is_header(split.cells):
            continue
        # A title such as "Arrival times" passes for a header, but the real one below is wider.
        is_phrase = split.width[0] == 1 and " " in split.cells[0]
        below = splits[index + 1 :] if is_phrase else splits[index + 1 : index + 2]
        if not any(other.width > split.width and is_header(other.cells) for other in below):
            return split
    return max(splits, key=lambda split: split.width)


def _rows(text: str, header: _Split, remarks: Remarks) -> Iterator[tuple[int, list[str]]]:
    below = islice(each_line(text), header.line, None)
    # Unless it is strict, the reader lets an unclosed quote swallow the rest of the file.
    reader = csv.reader(below, delimiter=header.separator, skipinitialspace=True, strict=True)
    width, next_line = len(header.cells), header.line + 1
    short, repeats = [], []
    try:
        for row in reader:
            line, next_line = next_line, header.line + reader.line_num + 1
            cells = list(map(str.strip, row))
            if not any(cells) or cells == ["```"]:
                continue
            if cells == header.cells and width > 1:
                repeats.append(line)
            elif len(cells) == width:
                yield line, cells
            elif extra := next(filter(None, cells[width:]), None):
                remarks.problem(
                    f"has more cells than the header's {width}, from {quote(extra)} on. "
                    f"Put double quotes around a cell that holds {header.separator!r}.",
                    line,
                )
            else:
                if any(header.cells[len(cells) :]):
                    short.append(line)
                yield line, (cells + [""] * width)[:width]
    except csv.Error:
        raise remarks.refusal(
            "has a double quote that is not closed, or text after the closing one. Put the "
            'whole cell in quotes, and double those inside it: "say ""hi"" to me".',
            next_line,
        ) from None
    remarks.note_lines("The header is repeated, and was skipped", repeats)
    remarks.note_lines("Cells missing from the end of a row were taken as blank", short)
