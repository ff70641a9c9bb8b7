"""Reads a text file in whichever encoding an editor or a spreadsheet saved it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import chardet

from stagestorm.errors import Problem, SetupError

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


def read_text(
    path: Path,
    most_bytes: int,
    most_lines: int | None = None,
    encoding: str | None = None,
    note: Callable[[str], None] | None = None,
) -> str:
    """The file's text, with every line ending made a newline. `note` hears of a guess."""
    try:
        # A pipe has no size, so the read is bounded too.
        is_too_large = path.stat().st_size > most_bytes
        with path.open("rb") as file:
            content = b"" if is_too_large else file.read(most_bytes + 1)
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}.") from None
    if is_too_large or len(content) > most_bytes:
        raise _refusal(path, f"is larger than the limit of {most_bytes // 2**20} MiB.")
    text, used = _decode(content, path, encoding)
    if note and not (encoding or used.startswith("utf")) and (sample := _NOT_ASCII.search(text)):
        note(
            f"{path.name} was read as {used}, by a guess, which gives {sample[0]!r}. "
            "If that is wrong, name its `encoding`."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if most_lines is not None and text.count("\n") > most_lines:
        raise _refusal(path, f"has more than the limit of {most_lines:,} lines.")
    # Files that were joined end to end keep a mark at the start of each.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff")


def each_line(text: str) -> Iterator[str]:
    """Lines with their newlines. `splitlines` would copy the text, and break at U+2028 too."""
    start = 0
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        yield text[start:end]
        start = end


def _decode(content: bytes, path: Path, encoding: str | None) -> tuple[str, str]:
    for signature, message in _NOT_TEXT.items():
        if content.startswith(signature):
            raise _refusal(path, message)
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
        raise _refusal(path, message) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise _refusal(path, f"is not text: line {line} holds a NUL. Remove it.")
    return text, used


def _refusal(path: Path, message: str) -> SetupError:
    return SetupError(Problem(message, file=str(path)))
