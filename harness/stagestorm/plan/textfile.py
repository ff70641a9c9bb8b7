"""Reads a text file in whichever encoding an editor or a spreadsheet saved it."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from stagestorm.errors import Problem, SetupError

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip archive. Save the sheet as CSV, or unpack it.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"PAR1\x15": "is a Parquet file. Save it as CSV or JSON Lines.",
}


def read_text(path: Path, most_bytes: int, most_lines: int | None = None) -> str:
    """The file's text, with every line ending made a newline."""
    try:
        # A pipe has no size, so the read is bounded too.
        is_too_large = path.stat().st_size > most_bytes
        with path.open("rb") as file:
            content = b"" if is_too_large else file.read(most_bytes + 1)
    except OSError as error:
        raise _refusal(path, f"cannot be read: {error.strerror}.") from None
    if is_too_large or len(content) > most_bytes:
        raise _refusal(path, f"is larger than the limit of {most_bytes // 2**20} MiB.")
    text = _decode(content, path).replace("\r\n", "\n").replace("\r", "\n")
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


def _decode(content: bytes, path: Path) -> str:
    for signature, message in _NOT_TEXT.items():
        if content.startswith(signature):
            raise _refusal(path, message)
    for encoding in _encodings(content):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise _refusal(path, "is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def _encodings(content: bytes) -> list[str]:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return [encoding]
    if b"\0" in content[:2]:
        return ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    # Text that is partly valid UTF-8 is damaged UTF-8, and Windows-1252 would garble it quietly.
    partly_utf8 = not content.decode("utf-8", errors="ignore").isascii()
    return ["utf-8"] if partly_utf8 else ["utf-8", "cp1252"]


def _refusal(path: Path, message: str) -> SetupError:
    return SetupError(Problem(message, file=str(path)))
