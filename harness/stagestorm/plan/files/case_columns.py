"""Maps a column of a case file to a part of a case, and its cells to values.

The keys of a flat JSON record are read as headers are.
"""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from stagestorm.errors import KeyPath, SetupError
from stagestorm.plan.as_typed import is_mapping, pair
from stagestorm.plan.cases import Case
from stagestorm.plan.checks import Check
from stagestorm.plan.document import parse_yaml
from stagestorm.plan.files.table import Notation, fold, words
from stagestorm.plan.files.text import Remarks, quote

CHECKS = ("expect", "expect_degraded")
# These two are keyed by the folded spelling.
_CASE_KEYS = {"tag": "tags"} | {fold(name): name for name in Case.model_fields}
_CHECK_KEYS = {fold(name): name for name in Check.model_fields}

# What other tools call the right answer. As metadata it would check nothing, and the run pass.
_ANSWERS = re.compile(
    r"exp|assert(ion)?s?|checks?|label|target|want(ed)?|gold(en)?|ideal|reference|groundtruths?"
    r"|(correct|right|gold|golden|ideal|reference|target)?(answer|output|response|completion)s?"
)
# A header looks like a check if it has one of these words anywhere,
_CHECK_WORDS = re.compile(
    r"must\w*|should\w*|shall|(not|i)?contains?|containing|assert\w*|(ground)?truths?|forbid\w*"
    r"|banned|prohibited|disallowed|unwanted|desired|acceptable|correct|golden|ideal|gt|rubrics?"
    r"|regexp?|equals|mentions|matches|(starts|ends)with|never|avoid|oracle|(black|block|deny)list"
)
# or if it ends in one of these, as `final_answer` does and `answer_style` does not.
_ANSWER_NOUNS = re.compile(
    r"(answer|output|response|completion|result|solution|label|keyword|phrase|substring|pattern"
    r"|fact|include|exclude|match|check)s?|reply|replies|criteria|criterion"
)
_CHECK_NAMES = re.compile(
    r"(gold|true|right|ref|reference|target|required?|want(ed)?)"
    r"(text|value|term|word|string|route|intent|class|category|tool|doc|docid|context|source|sql)s?"
    r"|(allowed|valid|(in|ex)cluded?|blocked|bad)(text|value|term|word|string)s?"
    r"|(answer|output|response|reply)(text|json|key|value)|(starts?|begins?|ends?)with"
    r"|goldstandard|notallowed|(pass|fail)(if|when)"
)
# `previous_answer`, `max_results` and `search_results` are inputs to the target.
_INPUT_WORDS = {
    *("previous", "prev", "prior", "last", "max", "min", "num", "n", "top"),
    *("search", "retrieved", "user", "file", "filter"),
}
_NOT_TYPOS = {"expert", "aspect", "respect", "exact", "height", "eight", "stage", "returns"}

_LITERALS = {"true": True, "false": False, "null": None}
_POINT = Notation(point=True)
_YES_OR_NO = {
    **dict.fromkeys(("true", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "no", "n", "0"), False),
}
# The colon keeps `{request_id}` text.
_OPERATORS = re.compile(r"""\{\s*["']?[\w.$\[\]-]+["']?\s*:""")
# 007 and +4930123 are order numbers and telephone numbers, and 12e4 is a hash.
_CODE = re.compile(r"0\d|\+|\d+[eE]\d")


@dataclass(frozen=True)
class Column:
    header: str
    key: str
    """One of a case's own keys."""
    inner: str | None = None
    """A path under `expect`, or a name under `metadata`. None if the column is the whole key."""
    operators: tuple[str, ...] = ()


def read_column(header: str, remarks: Remarks) -> Column:
    """Raises ValueError for a header that may be a misspelt check or key."""
    prefix, dot, rest = (part.strip() for part in header.partition("."))
    key = _CASE_KEYS.get(fold(prefix))
    if key and not dot:
        return Column(header, key)
    if key in (*CHECKS, "metadata") and not rest:
        raise ValueError(f"{quote(header)} has nothing after its dot.")
    # Whoever capitalised `expect` most likely did the same to the path.
    restyled = not prefix.islower()
    if key in CHECKS:
        path, operators = _path(rest, restyled)
        if restyled and any(character.isupper() for character in rest):
            remarks.note(
                f"The column {quote(header)} checks the path {path}. Paths are case-sensitive: "
                f"to keep capitals, write '{key}.' in lower case."
            )
        return Column(header, key, path, operators)
    if key == "metadata":
        return Column(header, key, _name(rest, restyled))
    name = _name(header, restyled=True)
    if why := _why_suspect(header):
        raise ValueError(f"{quote(header)} {why} If it is metadata, name it metadata.{name}.")
    return Column(header, "metadata", name)


def _path(text: str, restyled: bool) -> tuple[str, tuple[str, ...]]:
    if text.startswith("$."):
        return text, ()
    steps = text.split(".")
    operators: tuple[str, ...] = ()
    if fold(steps[-1]) in _CHECK_KEYS:
        operators = (_CHECK_KEYS[fold(steps.pop())],)
        if steps and fold(steps[-1]) == "length":
            operators = (_CHECK_KEYS[fold(steps.pop())], *operators)
    return ".".join(_name(step, restyled) for step in steps) or "$", operators


def _name(text: str, restyled: bool) -> str:
    """`Top K` and `TOP_K` are `top_k`. `topK` is not styled as a heading, so it is kept."""
    name = "_".join(unicodedata.normalize("NFC", text).split())
    is_heading = name.isupper() or not re.search(r"[^\W\d_][A-Z]", name)
    return name.lower() if restyled and is_heading else name


def _why_suspect(header: str) -> str | None:
    folded = fold(header)
    if (
        any("expect" in word or _closest(word, ["expect", "expected"]) for word in words(header))
        or _names_an_answer(header)
        or (folded in _CHECK_KEYS and folded != "length")
    ):
        return (
            "looks like a check, but would check nothing. Name it expect.PATH or "
            "expect.PATH.OPERATOR, as in expect.text.contains, or expect for the whole answer."
        )
    if near := _closest(folded, list(_CASE_KEYS)):
        return f"is not a key of a case. Did you mean '{_CASE_KEYS[near]}'?"
    if re.search(r"\w\.\w", header):
        return "looks like a path. If it is a check, put 'expect.' before it."
    return None


def _names_an_answer(header: str) -> bool:
    """Digits are ignored, so that `answer_2` counts as `answer`."""
    named = words(re.sub(r"\d+", " ", header))
    folded = "".join(named)
    if _ANSWERS.fullmatch(folded) or _CHECK_NAMES.fullmatch(folded):
        return True
    is_last_an_answer = (
        named and named[0] not in _INPUT_WORDS and _ANSWER_NOUNS.fullmatch(named[-1])
    )
    return bool(is_last_an_answer) or any(map(_CHECK_WORDS.fullmatch, named))


def _closest(word: str, choices: list[str]) -> str | None:
    near = [] if word in _NOT_TYPOS else get_close_matches(word, choices, n=1, cutoff=0.8)
    return near[0] if near else None


def read_cell(column: Column, cell: str, notation: Notation) -> Any:
    """Raises ValueError for text that the column cannot hold."""
    if column.key in CHECKS:
        check = _as_check(cell, column.operators, notation)
        if column.inner or (cell.startswith("{") and _holds_paths(check)):
            return check
        return {"$": check}
    match column.key:
        case "input":
            return cell
        case "outcome":
            return cell.lower()
        case "weight":
            return _as_number(cell, notation)
        case "tags":
            return _as_tags(cell)
        case "consistent":
            return _as_yes_or_no(cell)
        case _:
            return _as_yaml(cell, (column.key,))


def _holds_paths(check: Any) -> bool:
    return is_mapping(check) and not check.keys() & Check.model_fields.keys()


def _as_yaml(cell: str, key: KeyPath) -> Any:
    """`key` is the cell's place in a case."""
    # Most such cells are JSON, which is read a hundred times faster.
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(cell), list) and all(isinstance(i, str) for i in listed):
            return listed
    try:
        document = parse_yaml(cell, None, ("cases", 0, *key))
        if document.problems:
            raise SetupError(*document.problems)
    except SetupError as error:
        raise ValueError(f"{quote(cell)} {error.problems[0].message}") from None
    return document.data


def _as_number(cell: str, notation: Notation) -> float:
    if (number := notation.read(cell)) is None:
        raise ValueError(f"{quote(cell)} is not a number.")
    return number


def _as_yes_or_no(cell: str) -> bool:
    if cell.lower() not in _YES_OR_NO:
        raise ValueError(f"{quote(cell)} is neither true nor false.")
    return _YES_OR_NO[cell.lower()]


def _as_tags(cell: str) -> Any:
    return _as_yaml(cell, ("tags",)) if cell.startswith("[") else re.findall(r"[^\s,;|]+", cell)


def read_metadata(cells: list[str], notation: Notation) -> list[Any]:
    """A column has one type, so that the postcode 90210 stays text beside 02134."""
    values = []
    for cell in cells:
        try:
            possible = _possible_values(cell, notation)
        except ValueError:
            return list(cells)
        if len(possible) == 1:
            return list(cells)
        values.append(possible[1])
    return values


def _as_check(cell: str, operators: tuple[str, ...], notation: Notation) -> Any:
    """The check in a cell, whose header ends in `operators`, as in ("length", "gte")."""
    if not operators:
        if _OPERATORS.match(cell):
            return _as_yaml(cell, ("expect", "$"))
        return _as_check(cell, ("equals",), notation)
    match operators[0]:
        case "equals":
            possible = _possible_values(cell, notation)
            return cell if len(possible) == 1 else {"one_of": possible}
        case "length" if operators[1:] in ((), ("equals",)) and not _OPERATORS.match(cell):
            return {"length": _as_number(cell, notation)}
        case "length":
            return {"length": _as_check(cell, operators[1:], notation)}
        case name:
            return {name: _operand(name, cell, notation)}


def _operand(operator: str, cell: str, notation: Notation) -> Any:
    match operator:
        case "gt" | "gte" | "lt" | "lte":
            return _as_number(cell, notation)
        case "not_empty":
            return _as_yes_or_no(cell)
        case "one_of":
            options = _texts(cell) or filter(None, map(str.strip, re.split(r"[|,;]", cell)))
            return [value for option in options for value in _possible_values(option, notation)]
        case "contains":
            return _texts(cell) or [_text_or_item(cell)]
        case "not_contains":
            return _texts(cell) or [_text_or_item(cell), *_possible_values(cell, _POINT)[2:]]
        case _:
            return cell


def _text_or_item(cell: str) -> Any:
    """In a list, `42` matches the number as well as the text."""
    possible = _possible_values(cell, _POINT)
    return cell if len(possible) == 1 else pair(cell, possible[1])


def _texts(cell: str) -> list[str] | None:
    """The items of `["a", "b"]`. `[1]` and `[ERROR]` are text that an answer may well hold."""
    if not (cell.startswith("[") and cell.endswith("]") and re.search("[,\"'“]", cell)):
        return None
    with suppress(ValueError, RecursionError):
        if all(isinstance(item, str) for item in json.loads(cell)):
            return list(json.loads(cell))
    raise ValueError(
        f'{quote(cell)} could be a list or text. Put each item in double quotes: ["a", "b"].'
    )


def _possible_values(cell: str, notation: Notation) -> list[Any]:
    """The text itself, and then the other values that it spells."""
    if cell.lower() in _LITERALS:
        return [cell, _LITERALS[cell.lower()]]
    if cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return [cell, json.loads(cell)]
    number = None if _CODE.match(cell) else notation.read(cell)
    if number is None:
        return [cell]
    # A spreadsheet writes 0,5 where the target would write 0.5.
    return [cell, number, str(number)] if "," in cell else [cell, number]
