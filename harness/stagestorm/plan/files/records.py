"""The records of a JSON or JSON Lines file, each with its line."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from stagestorm.plan.document import MAX_DEPTH
from stagestorm.plan.files.text import Remarks, each_line, quote

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TOO_DEEP = f"is nested more than {MAX_DEPTH} deep."

_COMMENT = ("#", "//", "```")
_GAP = re.compile(r"(?:[\s,]+|(?:#|//|```).*)*+")
# `[16/Nov/2023…` and `[draft] cases` are not JSON.
_OPENING = re.compile(r'\{\s*["}]|\[\s*[{"\]]')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A parser keeps the last of two equal keys, which would silently drop a check."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {quote(key)} is given twice")
        mapping[key] = value
    return mapping


class Respelt(float):
    """A number with its original text, where Python would spell it differently, as with 19.90."""

    text: str


def _number(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    respelt = Respelt(number)
    respelt.text = text
    return respelt


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_number)


def decode_strictly(text: str) -> Any:
    return _DECODER.decode(text)


def decode_quickly(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        # Python writes NaN, which only its own parser reads.
        return decode_strictly(text)


def looks_like_json(text: str) -> bool:
    return bool(_OPENING.match(text, _skip(text, 0)))


def read_records(
    text: str, decode: Callable[[str], Any], remarks: Remarks, wrapper: str
) -> Iterator[tuple[int, Any]]:
    """Reads a record a line, a list of records, or such a list under the key `wrapper`."""
    start = _skip(text, 0)
    if opening := re.compile(rf'\{{\s*"{wrapper}"\s*:\s*\[', re.I).match(text, start):
        return _list_items(text, opening.end(), "]}", remarks)
    if _has_a_record_a_line(text):
        return _by_line(text, decode, remarks)
    if text.startswith("[", start):
        return _list_items(text, start + 1, "]", remarks)
    return _list_items(text, start, "", remarks)


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _has_a_record_a_line(text: str) -> bool:
    lines = (line.strip() for line in each_line(text))
    top = list(islice((line for line in lines if line and not line.startswith(_COMMENT)), 2))
    if len(top) < 2:
        return False
    with suppress(ValueError, RecursionError):
        json.loads(top[0].removesuffix(","))
        return True
    # A broken first record must not hide the problems of the others.
    return all(line.startswith("{") and line.endswith("}") for line in top)


def _by_line(
    text: str, decode: Callable[[str], Any], remarks: Remarks
) -> Iterator[tuple[int, Any]]:
    for number, padded in enumerate(each_line(text), 1):
        line = padded.strip().removesuffix(",")
        if not line or line.startswith(_COMMENT):
            continue
        try:
            yield number, decode(line)
        except (ValueError, RecursionError) as error:
            remarks.problem(_error_message(error), number)


def _list_items(
    text: str, position: int, closers: str, remarks: Remarks
) -> Iterator[tuple[int, Any]]:
    """Decodes the items one at a time, since a parser does not say where each one was."""
    line, counted = 1, 0
    while (position := _skip(text, position)) < len(text) and text[position] != closers[:1]:
        line, counted = line + text.count("\n", counted, position), position
        try:
            record, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise remarks.refusal(_error_message(error), getattr(error, "lineno", line)) from None
        yield line, record
    for closer in closers:
        if position == len(text):
            raise remarks.refusal(f"ends before its closing {closer}. Is it cut short?", line)
        if text[position] != closer:
            break
        position = _skip(text, position + 1)
    if position < len(text):
        rest = quote(text[position : position + 100].partition("\n")[0])
        line += text.count("\n", counted, position)
        raise remarks.refusal(f"has {rest} after its list, which must be all it holds.", line)


def _error_message(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    return f"is not valid JSON: {str(error).partition(':')[0]}."
