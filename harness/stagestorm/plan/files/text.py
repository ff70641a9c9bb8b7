"""Reads a file as text, and collects the problems and notes that reading it gives."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import chardet

from stagestorm.errors import Problem, SetupError
from stagestorm.units import count_of

MAX_PROBLEMS = 20

_MAX_QUOTE = 60
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "cp949", "gb18030", "big5hkscs"),
)
_NOT_ASCII = re.compile(r"[^\0-\x7f]\w{0,20}")
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV, or unpack it.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"PAR1\x15": "is a Parquet file. Save it as CSV or JSON Lines.",
}


@dataclass
class Remarks:
    """Problems stop the run and are raised together. Notes say what was assumed or left out."""

    file: str
    notes: list[str] = field(default_factory=list)
    _problems: list[Problem] = field(default_factory=list)
    _unlisted: int = 0

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def note_lines(self, sentence: str, lines: list[int]) -> None:
        """Adds one note for all of these lines, or none if there are no lines."""
        if lines:
            more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
            self.note(f"{sentence}: line {lines[0]}{more}.")

    def problem(self, message: str, line: int | None = None) -> None:
        if len(self._problems) < MAX_PROBLEMS:
            self._problems.append(Problem(message, file=self.file, line=line))
        else:
            self._unlisted += 1

    def refusal(self, message: str, line: int | None = None) -> SetupError:
        """The error for a problem that stops the reading. It lists the earlier problems too."""
        self._problems.append(Problem(message, file=self.file, line=line))
        return self._error()

    def raise_problems(self) -> None:
        if self._problems:
            raise self._error()

    def _error(self) -> SetupError:
        problems = sorted(self._problems, key=lambda problem: problem.line or 0)
        if self._unlisted:
            rest = count_of(self._unlisted, "more problem")
            problems.append(Problem(f"has {rest}.", file=self.file))
        return SetupError(*problems)


def quote(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTE else f"{text[:_MAX_QUOTE]}…")


def read_text(
    path: Path,
    max_bytes: int,
    max_lines: int | None = None,
    encoding: str | None = None,
    remarks: Remarks | None = None,
) -> str:
    """The file's text, with every line ending made a newline. A guessed encoding is noted."""
    remarks = remarks or Remarks(str(path))
    try:
        # A pipe has no size, so the read is bounded too.
        is_too_large = path.stat().st_size > max_bytes
        with path.open("rb") as file:
            content = b"" if is_too_large else file.read(max_bytes + 1)
    except OSError as error:
        raise remarks.refusal(f"cannot be read: {error.strerror}.") from None
    if is_too_large or len(content) > max_bytes:
        raise remarks.refusal(f"is larger than the limit of {max_bytes // 2**20} MiB.")
    text, used = _decode(content, encoding, remarks)
    if not (encoding or used.startswith("utf")) and (sample := _NOT_ASCII.search(text)):
        remarks.note(
            f"{path.name} was read as {used}, by a guess, which gives {sample[0]!r}. "
            "If that is wrong, name its `encoding`."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if max_lines is not None and text.count("\n") > max_lines:
        raise remarks.refusal(f"has more than the limit of {max_lines:,} lines.")
    # Files that were joined end to end keep a byte order mark at the start of each.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")


def each_line(text: str) -> Iterator[str]:
    """Lines with their newlines. `splitlines` would copy the text, and break at U+2028 too."""
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        yield text[start:end]
        start = end


def _decode(content: bytes, encoding: str | None, remarks: Remarks) -> tuple[str, str]:
    for signature, message in _NOT_TEXT.items():
        if content.startswith(signature):
            raise remarks.refusal(message)
    detected = (
        encoding
        or chardet.detect(
            content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
        )["encoding"]
    )
    used = detected or "utf-8"
    try:
        text = content.decode(used)
    except UnicodeError:
        message = f"is not text in {used}. Save it as UTF-8, or name its `encoding`."
        raise remarks.refusal(message) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise remarks.refusal(f"is not text: line {line} holds a NUL. Remove it.")
    return text, used
