"""Reads a file of cases: JSON Lines, JSON, YAML, a table or plain text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagestorm.errors import KeyPath
from stagestorm.plan.document import MAX_DEPTH, Document, parse_yaml
from stagestorm.plan.files.case_rows import cases_of_records, cases_of_table, names_an_input
from stagestorm.plan.files.records import (
    TOO_DEEP,
    decode_strictly,
    looks_like_json,
    read_records,
)
from stagestorm.plan.files.remarks import Remarks, quote
from stagestorm.plan.files.table import MAX_TITLE_LINES, read_table
from stagestorm.plan.resolve import VARIABLE
from stagestorm.plan.textfile import each_line, read_text

MAX_BYTES = 256 * 2**20
MAX_YAML_BYTES = 16 * 2**20
MAX_LINES = 2_000_000

_YAML = (".yaml", ".yml")
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv", ".tab")
_TEXT = (".txt", ".text", "")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_NO_CASES = "has no cases."


@dataclass
class CaseFile(Document):
    notes: list[str] = field(default_factory=list)
    """Sentences for the user on what was assumed or skipped."""


def is_named_like_cases(name: str) -> bool:
    return name.lower().endswith((*_YAML, *_JSON, *_TABLES, *filter(None, _TEXT)))


def read_cases(path: Path, encoding: str | None = None) -> CaseFile:
    """The cases as a plan would hold them, not yet validated. Raises SetupError."""
    remarks, suffix = Remarks(str(path)), path.suffix.lower()
    most_bytes = MAX_YAML_BYTES if suffix in _YAML else MAX_BYTES
    text = read_text(path, most_bytes, MAX_LINES, encoding, remarks.note)
    if not text.strip():
        raise remarks.refusal(_NO_CASES)
    read = _from_yaml(text, remarks) if suffix in _YAML else _from_others(text, suffix, remarks)
    for index, case in enumerate(read.data if "${" in text else ()):
        if variable := _ruled_out_variable(case):
            remarks.problem(
                f"rules out {variable}, but no variable is filled in a case file, so that would "
                "check nothing. Move this case into the plan, where $${ keeps the text as it is.",
                read.lines.get((index,)),
            )
    remarks.raise_problems()
    return read


def _ruled_out_variable(value: Any) -> str | None:
    """Any other check would fail on a variable that was not filled in, and so show it."""
    if isinstance(value, dict):
        if found := VARIABLE.search(str(value.get("not_contains", ""))):
            return found[0]
        if re.search(r"\(\?<?!", pattern := str(value.get("regex", ""))) and (
            found := VARIABLE.search(pattern)
        ):
            return found[0]
        value = list(value.values())
    inside = value if isinstance(value, list) else ()
    return next(filter(None, map(_ruled_out_variable, inside)), None)


def _from_others(text: str, suffix: str, remarks: Remarks) -> CaseFile:
    cases = list(_cases(text, suffix, remarks))
    remarks.raise_problems()
    if not cases:
        raise remarks.refusal(_NO_CASES)
    lines: dict[KeyPath, int] = {(index,): line for index, (line, _) in enumerate(cases)}
    return CaseFile([case for _, case in cases], remarks.file, lines, notes=remarks.notes)


def _cases(text: str, suffix: str, remarks: Remarks) -> Iterable[tuple[int, Any]]:
    if suffix not in (*_JSON, *_TABLES, *_TEXT):
        raise remarks.refusal(
            f"ends in {suffix}, which does not tell its format. "
            "Use .jsonl, .json, .yaml, .csv, .tsv or .txt."
        )
    # As plain text, a table or records saved under .txt would be sent with their checks unread.
    if suffix in _JSON or (suffix in _TEXT and _holds_records(text)):
        records = read_records(text, decode_strictly, remarks, wrapper="cases")
        return cases_of_records(_sound(records, remarks), remarks)
    if suffix in _TABLES or _holds_a_table(text):
        return cases_of_table(read_table(text, names_an_input, remarks), remarks)
    lines = enumerate(map(str.strip, each_line(text)), 1)
    return ((number, {"input": line}) for number, line in lines if line)


def _holds_records(text: str) -> bool:
    return looks_like_json(text) and bool(re.search(r'"(input|turns)"\s*:', text, re.IGNORECASE))


def _holds_a_table(text: str) -> bool:
    """Whether it starts with a header that has `input`, or has one with a check under a title."""
    top = text.lstrip().split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]
    for number, line in enumerate(top):
        names = [name.strip(' "').lower() for name in re.split(r"[\t;,|]", line)]
        if "input" in names and (number == 0 or "\t" in line or "expect" in line.lower()):
            return True
    return False


def _sound(records: Iterable[tuple[int, Any]], remarks: Remarks) -> Iterator[tuple[int, Any]]:
    for line, record in records:
        if flaw := _flaw(record, MAX_DEPTH):
            remarks.problem(flaw, line)
        else:
            yield line, record


def _flaw(value: Any, depth_left: int) -> str | None:
    """What JSON lets through and a plan's YAML does not."""
    if isinstance(value, str):
        is_broken = not value.isascii() and _HALF_A_CHARACTER.search(value)
        return "has a \\u escape that is half of a character." if is_broken else None
    if not isinstance(value, dict | list):
        return None
    if depth_left == 0:
        return TOO_DEEP
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return next(filter(None, (_flaw(item, depth_left - 1) for item in inside)), None)


def _from_yaml(text: str, remarks: Remarks) -> CaseFile:
    document = parse_yaml(text, remarks.file)
    for problem in document.problems:
        name = next((step for step in reversed(problem.key) if isinstance(step, str)), "input")
        remarks.problem(f"{quote(name)} {problem.message}", problem.line)
    root: KeyPath = ()
    if isinstance(document.data, dict):
        root = tuple(key for key in document.data if key.lower() == "cases")[:1]
        for key in document.data.keys() - root if root else ():
            message = f"has {quote(key)} beside 'cases', which must be all it holds."
            remarks.problem(message, document.lines[key,])
    remarks.raise_problems()
    cases = document.at(root)
    if not cases:
        raise remarks.refusal(_NO_CASES)
    if not isinstance(cases, list):
        message = "is not a list of cases. Start each case with '- '."
        raise remarks.refusal(message, document.lines[root])
    lines = {key[len(root) :]: line for key, line in document.lines.items()}
    quoted = {key[len(root) :] for key in document.quoted}
    return CaseFile(cases, remarks.file, lines, quoted, notes=remarks.notes)
