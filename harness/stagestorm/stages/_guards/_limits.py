"""Refuses input that would crash or stall what comes after, at a cost that the limits bound."""

import json
import math
import re
import unicodedata
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from stageflow import StageContext, StageKind, StageOutput

from stagestorm.stages._guards._outputs import block
from stagestorm.stages._wrapper import require

_FORBIDDEN = {
    "control_character": re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"),
    # Half a surrogate pair, a noncharacter, or what a lossy decoder leaves behind.
    "bad_encoding": re.compile(r"[\ud800-\udfff\ufdd0-\ufdef\ufffd-\uffff]"),
    # Overrides of direction, and the invisible copies of ASCII.
    "bad_unicode": re.compile(r"[\u202d\u202e\U000e0000-\U000e007f]"),
}
# Only the three flags that are emoji. Any other five tags after a flag would be hidden text.
_REGIONAL_FLAG = re.compile(
    "|".join(
        "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in f"{region}\x7f")
        for region in ("gbeng", "gbsct", "gbwls")
    )
)
_MAX_MARKS = 30
"""In a row. It is the bound of Unicode's Stream-Safe Text Format."""
_MAX_DIGITS = 40
_DEEPEST = 200
"""Well inside Python's recursion limit."""
# The closing quote is optional so that a string with none is passed over once, not at each quote.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.S)


class _RefusedError(Exception):
    def __init__(self, code: str, problem: str, hint: str, **detail: object) -> None:
        self.code, self.problem, self.hint, self.detail = code, problem, hint, detail

    def output(self, where: str) -> StageOutput:
        reason = f"The {where} {self.problem}."
        return block(reason, code=self.code, hint=self.hint, where=where, **self.detail)


class InputLimitsGuard:
    """Blocks oversized or malformed input. Put it first.

        guard = InputLimitsGuard(max_chars=8_000, parse_json=True)

    It checks the input, and the run's metadata. Its output has the input as `text`, and with
    `parse_json` the parsed `value`.

    Args:
        max_chars: For the input, and for all the text in the metadata together.
        max_run: The longest stretch of ASCII with no space, or of space alone. Such runs are
            what makes a careless regular expression quadratic.
        max_depth: How deep lists and mappings may nest.
        max_items: How many keys and values there may be.
        parse_json: The input must be strict JSON, and the limits apply to what is in it too.
    """

    name = "input_limits_guard"
    kind = StageKind.GUARD

    def __init__(
        self,
        *,
        max_chars: int = 32_000,
        max_run: int = 2_000,
        max_depth: int = 32,
        max_items: int = 5_000,
        parse_json: bool = False,
    ) -> None:
        limits = {"max_chars": max_chars, "max_run": max_run, "max_items": max_items}
        for name, limit in limits.items():
            require(isinstance(limit, int) and limit >= 1, name, limit, "a whole number from 1")
        is_depth = isinstance(max_depth, int) and 1 <= max_depth <= _DEEPEST
        require(is_depth, "max_depth", max_depth, f"from 1 to {_DEEPEST}")
        self._max_chars = max_chars
        self._max_run = max_run
        self._max_depth = max_depth
        self._max_items = max_items
        self._parse_json = parse_json

    async def execute(self, ctx: StageContext) -> StageOutput:
        text: object = ctx.snapshot.input_text
        try:
            self._check_value(ctx.snapshot.metadata)
        except _RefusedError as refused:
            return refused.output("metadata")
        try:
            if not isinstance(text, str):
                problem = "is missing" if text is None else f"is a {type(text).__name__}, not text"
                raise _RefusedError("not_text", problem, "Send text.")
            _at_most(self._max_chars, len(text), "too_long", "characters")
            if not text.strip():
                raise _RefusedError("empty", "is blank", "Send some text.")
            if not self._parse_json:
                self._check_text(text)
                return StageOutput.ok(text=text)
            self._check_value(value := self._parsed(text))
            return StageOutput.ok(text=text, value=value)
        except _RefusedError as refused:
            return refused.output("input")

    def _check_text(self, text: str) -> None:
        unflagged = _REGIONAL_FLAG.sub("", text)
        for code, pattern in _FORBIDDEN.items():
            if found := pattern.search(unflagged):
                name = f"U+{ord(found[0]):04X}"
                raise _RefusedError(code, f"holds {name}", "Remove it.", character=name)
        if len(text) > self._max_run:
            longest = max(map(len, re.findall(r"[!-~]+|\s+", text)), default=0)
            _at_most(self._max_run, longest, "long_run", "characters in an unbroken run")
        if not text.isascii():
            runs = (len(list(run)) for is_mark, run in groupby(text, _has_no_width) if is_mark)
            _at_most(_MAX_MARKS, max(runs, default=0), "bad_unicode", "marks in a row")

    def _check_value(self, value: object) -> None:
        """Not recursive. A value that holds itself ends at the limit on depth or on items."""
        stack, items, characters = [(value, 1)], 0, 0
        while stack:
            item, depth = stack.pop()
            if isinstance(item, str | bytes):
                characters += len(item)
                _at_most(self._max_chars, characters, "too_long", "characters")
                self._check_text(item if isinstance(item, str) else "")
            elif isinstance(item, Mapping | list | tuple | set | frozenset):
                _at_most(self._max_depth, depth, "too_deep", "levels of nesting")
                items += len(item) * (2 if isinstance(item, Mapping) else 1)
                _at_most(self._max_items, items, "too_many_items", "keys and values")
                inside = [*item, *item.values()] if isinstance(item, Mapping) else item
                stack += ((part, depth + 1) for part in inside)
            elif isinstance(item, float) and not math.isfinite(item):
                raise _RefusedError("bad_number", f"holds {item}", "Use finite numbers.")

    def _parsed(self, text: str) -> Any:
        depth = 0
        # The parser recurses, so depth is counted before it sees the text.
        for token in _STRING_OR_BRACKET.findall(text):
            depth += (token in "[{") - (token in "]}")
            _at_most(self._max_depth, depth, "too_deep", "levels of nesting")
        try:
            return json.loads(text, object_pairs_hook=_without_twins, parse_int=_short_int)
        except json.JSONDecodeError as error:
            problem = f"is not JSON: {error}"
            raise _RefusedError("bad_json", problem, "Send valid JSON.", at=error.pos) from None


def _at_most(limit: int, found: int, code: str, what: str) -> None:
    if found > limit:
        problem = f"has more than {limit:,} {what}"
        raise _RefusedError(code, problem, "Keep within the limit.", limit=limit)


def _has_no_width(character: str) -> bool:
    return unicodedata.category(character) in ("Mn", "Me", "Cf")


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins, so a check could see the other one."""
    if len(mapping := dict(pairs)) < len(pairs):
        raise _RefusedError("bad_json", "repeats a key", "Give each key once.")
    return mapping


def _short_int(digits: str) -> int:
    _at_most(_MAX_DIGITS, len(digits.lstrip("-")), "bad_number", "digits in a number")
    return int(digits)
