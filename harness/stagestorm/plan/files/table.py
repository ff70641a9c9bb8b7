"""Reads a CSV or TSV table: its header, its rows, and the numbers in its cells."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from stagestorm.plan.files.text import Remarks, each_line, quote

MAX_TITLE_LINES = 100
MAX_COLUMNS = 10_000

# A table of one column has no separator, so `Hello, you` and `0,5` each stay one cell.
# Text never holds a NUL.
_NO_SEPARATOR = "\0"
_SEPARATORS = (_NO_SEPARATOR, "\t", ";", ",", "|")
_DECLARED = re.compile(r'\s*"?sep=(.)"?[ ,;\t]*\n', re.IGNORECASE)
_MAX_CELL = 2**31 - 1
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")
_SPACING = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
_MINUS = "\N{MINUS SIGN}"
_MAX_NUMBER = 400


@dataclass(frozen=True)
class CsvTable:
    header: list[str]
    line: int
    separator: str
    rows: Iterator[tuple[int, list[str]]]
    """The line number and cells of each row that is not blank. It is as wide as the header."""


@dataclass(frozen=True)
class _SplitLine:
    line: int
    separator: str
    cells: list[str]

    @property
    def width(self) -> tuple[int, int]:
        return sum(map(bool, self.cells)), len(self.cells)


def read_table(text: str, is_header: Callable[[list[str]], bool], remarks: Remarks) -> CsvTable:
    """If no row passes `is_header`, the widest is taken, so the caller can say what it lacks."""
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
    return CsvTable(header.cells, header.line, header.separator, _rows(text, header, remarks))


def is_total(row: list[str]) -> bool:
    """Whether the row is a spreadsheet's sum of the rows above it."""
    label, *others = filter(None, row)
    is_sum = bool(others) and all(re.fullmatch(r"-?\d[\d.,'\s]*", cell) for cell in others)
    return is_sum and label.lower().rstrip(":") in ("total", "totals", "grand total", "sum")


def _split(number: int, line: str, separators: tuple[str, ...]) -> _SplitLine:
    """Splits the line by the separator that gives the most cells."""
    best = _SplitLine(number, separators[0], [line.strip()])
    for separator in separators:
        with suppress(csv.Error, ValueError):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if len(cells) > len(best.cells) or separator == separators[0]:
                best = _SplitLine(number, separator, [cell.strip() for cell in cells])
    return best


def _header(splits: list[_SplitLine], is_header: Callable[[list[str]], bool]) -> _SplitLine:
    for index, split in enumerate(splits):
        if not is_header(split.cells):
            continue
        # A title such as "Arrival times" passes for a header, but the real one below is wider.
        is_phrase = split.width[0] == 1 and " " in split.cells[0]
        below = splits[index + 1 :] if is_phrase else splits[index + 1 : index + 2]
        if not any(other.width > split.width and is_header(other.cells) for other in below):
            return split
    return max(splits, key=lambda split: split.width)


def _rows(text: str, header: _SplitLine, remarks: Remarks) -> Iterator[tuple[int, list[str]]]:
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


def words(header: str) -> list[str]:
    """`ContextTokens`, `context_tokens` and ` Context tokens` are all ["context", "tokens"]."""
    return _WORD.findall(_HUMP.sub(" ", unicodedata.normalize("NFKC", header)).lower())


def fold(header: str) -> str:
    """The header's words joined, for comparing. `CONTEXTTOKENS` does not show where they split."""
    return "".join(words(header))


class _DecimalMark:
    """Recognises numbers that have this decimal mark, and no misplaced thousands mark.

    The `thousands` option of pandas drops the mark wherever it is, and so reads 0,5 as 5.
    """

    def __init__(self, mark: str, thousands: str) -> None:
        whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_SPACING}][0-9]{{3}})+"
        fraction = rf"[{mark}][0-9]+"
        self.fits = re.compile(
            rf"[-+{_MINUS}]?(?:(?:{whole})(?:{fraction})?|{fraction})(?:[eE][-+]?[0-9]+)?"
        ).fullmatch
        self._replacements = str.maketrans(mark + _MINUS, ".-", thousands + _SPACING)

    def for_python(self, cell: str) -> str | None:
        return cell.translate(self._replacements) if self.fits(cell) else None


_POINT, _COMMA = _DecimalMark(".", ","), _DecimalMark(",", ".")


@dataclass(frozen=True)
class Notation:
    """The decimal marks of a column. A mark counts if some cell can be read no other way."""

    point: bool = False
    comma: bool = False
    point_is_ambiguous: bool = False
    """Whether `1.234` needs such a cell to be a decimal, as `1,234` always does."""

    @classmethod
    def of(cls, cells: Iterable[str], point_is_ambiguous: bool = False) -> "Notation":
        fits = {(bool(_POINT.fits(cell)), bool(_COMMA.fits(cell))) for cell in cells}
        return cls((True, False) in fits, (False, True) in fits, point_is_ambiguous)

    def read(self, cell: str) -> int | float | None:
        """None if the cell is no number. Raises ValueError if it could be either of two."""
        if len(cell) > _MAX_NUMBER:
            return None
        cell = unicodedata.normalize("NFKC", cell)
        point, comma = _POINT.for_python(cell), _COMMA.for_python(cell)
        if point and comma and point != comma:
            if self.point == self.comma and (self.comma or self.point_is_ambiguous or "," in cell):
                whole, decimal = sorted((point, comma), key=len)
                raise ValueError(
                    f"{quote(cell)} could be {whole} or {decimal}. Write {whole}, or {decimal}0."
                )
            point = None if self.comma else point
        if (plain := point or comma) is None or not math.isfinite(float(plain)):
            return None
        return int(plain) if plain.lstrip("+-").isdecimal() else float(plain)
