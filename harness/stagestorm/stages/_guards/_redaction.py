"""Takes personal and health identifiers out of a text, in several passes."""

import asyncio
import html
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from stageflow import StageCancellationRequested, StageContext, StageKind, StageOutput

from stagestorm.stages._failure import failure
from stagestorm.stages._guards._folding import Traced, windows
from stagestorm.stages._guards._identifiers import Span
from stagestorm.stages._guards._outputs import GuardSource
from stagestorm.stages._wrapper import require

Pass = Callable[[str], Awaitable[Iterable[Span]]]

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_WORD = f"(?:{'|'.join(_DIGITS)}|oh)"
_SPOKEN = re.compile(
    rf"\b{_DIGIT_WORD}\b,?(?=[ -]{{1,3}}(?:{_DIGIT_WORD}\b|\d|double|triple))"
    rf"|(?<=[a-z\d][ -])\b{_DIGIT_WORD}\b",
    re.I | re.A,
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen")
_PAIRS = {word: str(n) for n, word in enumerate([*_TEENS, "eighteen", "nineteen"], 10)}
_PAIRS |= {word: f"{n}0" for n, word in enumerate(_TENS, 2)}
_SPOKEN_PAIR = re.compile(
    rf"\b(?:(?:{'|'.join(_TENS)})[ -](?:{'|'.join(_DIGITS[1:])})|{'|'.join(_PAIRS)})\b"
    rf"(?![ -](?:first|second|third|[a-z]{{3,5}}th)\b)(?:,(?= (?:{_DIGIT_WORD}|\w+ty|\w+teen)\b))?",
    re.I | re.A,
)
_SAID_GAP = re.compile(r"(?<=\d) (?:dash|hyphen|slash) (?=\d)", re.I)
_TIMES = re.compile(r"\b(?:double|triple) \d\b", re.I | re.A)
_ESCAPED = re.compile(r"%[2-7][0-9A-Fa-f]|&#?\w{2,8};")
_PADDING = re.compile(r"[^\S\n]{2,}+|[^\S\n ]")


class Redacted(NamedTuple):
    text: str
    counts: dict[str, int]
    """How many identifiers of each kind were taken out."""


class RedactionStage:
    """Replaces names, contact details, and account and medical numbers with `[KIND]`.

        redact = RedactionStage(passes=[NerPass()])
        pipeline = Pipeline().with_stage("redact", redact, "guard")

        (await redact.redact("Call 202 555 0147.")).text      # 'Call [PHONE].'

    The text is normalised, searched for patterns, and then given to each further pass. The rest
    of it is returned as it was written. The output has `text` and `counts`, and never an
    identifier. If a pass fails, so does the stage.

    Args:
        read: `STAGE.KEY` of the text, if it is not the run's input.
        passes: Async functions that take a text and return `(start, end, kind)` for each
            identifier in it. What earlier passes found is hidden from them behind `*`.
        keep: Kinds to leave in, such as `["IP"]`.
        timeout_s: How long all the further passes together may take.
        max_chars: A longer text is blocked.
    """

    name = "redaction"
    kind = StageKind.GUARD

    def __init__(
        self,
        *,
        read: str | None = None,
        passes: Sequence[Pass] = (),
        keep: Collection[str] = (),
        timeout_s: float = 20.0,
        max_chars: int = 200_000,
    ) -> None:
        is_passes = isinstance(passes, Sequence) and all(map(callable, passes))
        require(is_passes, "passes", passes, "a list of async functions")
        require(not isinstance(keep, str), "keep", keep, "a list of kinds")
        require(timeout_s > 0, "timeout_s", timeout_s, "more than 0")
        require(max_chars >= 1, "max_chars", max_chars, "at least 1")
        # Compiling the patterns takes a moment, which belongs neither to import nor to a request.
        from stagestorm.stages._guards import _identifiers, _names

        self._finders = (_identifiers.find_identifiers, _names.find_names)
        self._source = GuardSource("read", read)
        self._passes = tuple(passes)
        self._keep = frozenset(keep)
        self._timeout_s = timeout_s
        self._max_chars = max_chars

    async def execute(self, ctx: StageContext) -> StageOutput:
        text = self._source.text(ctx, self._max_chars)
        if isinstance(text, StageOutput):
            return text
        try:
            return StageOutput.ok((await self.redact(text))._asdict())
        except StageCancellationRequested:
            raise
        except Exception as error:
            # The error's own message may quote the text.
            return failure(
                f"A redaction pass raised {type(error).__name__}.",
                code="redaction_failed",
                hint="Do not use the text. Send it again once the pass works.",
                cause=type(error).__name__,
            )

    async def redact(self, text: str) -> Redacted:
        """The same outside a pipeline, for a text of any length. Raises what a pass raises."""
        spans = self._merged(await self._by_pattern(text))
        async with asyncio.timeout(self._timeout_s):
            for find in self._passes:
                masked = _replaced(text, spans, lambda start, end, _: "*" * (end - start))
                found = list(await find(masked))
                if not all(0 <= start < end <= len(text) for start, end, _ in found):
                    raise ValueError("A pass returned a span that is not in the text.")
                spans = self._merged(spans + found)
        redacted = _replaced(text, spans, lambda _start, _end, kind: f"[{kind}]")
        return Redacted(redacted, dict(Counter(kind for *_, kind in spans)))

    async def _by_pattern(self, text: str) -> list[Span]:
        normal = Traced.folded(text).sub(_ESCAPED, lambda code: html.unescape(unquote(code)))
        normal = normal.sub(_PADDING, lambda _: " ").sub(_SPOKEN_PAIR, _as_pair)
        normal = normal.sub(_SPOKEN, _as_digit).sub(_SAID_GAP, lambda _: "-")
        normal = normal.sub(_TIMES, lambda said: said[-1] * (2 if said[0] in "dD" else 3))
        spans: list[Span] = []
        for offset, piece, own in windows(normal.text):
            if offset:
                await asyncio.sleep(0)
            for start, end, kind in (span for find in self._finders for span in find(piece)):
                if start in own:
                    end = start + len(piece[start:end].rstrip(" ,"))
                    spans.append((*normal.original(offset + start, offset + end), kind))
        return spans

    def _merged(self, spans: list[Span]) -> list[Span]:
        """Spans that overlap become one, of the kind that starts first or was found first."""
        merged: list[Span] = []
        for start, end, kind in sorted(spans, key=lambda span: span[0]):
            if kind in self._keep:
                continue
            if merged and start < merged[-1][1]:
                first, last, kind = merged.pop()
                start, end = first, max(end, last)
            merged.append((start, end, kind))
        return merged


def _as_pair(words: str) -> str:
    tens, *units = re.findall("[a-z]+", words.lower())
    return _PAIRS[tens][0] + _as_digit(units[0]) if units else _PAIRS[tens]


def _as_digit(word: str) -> str:
    word = word.lower().rstrip(",")
    return "0" if word == "oh" else str(_DIGITS.index(word))


def _replaced(text: str, spans: list[Span], by: Callable[[int, int, str], str]) -> str:
    parts, done = [], 0
    for start, end, kind in spans:
        parts += [text[done:start], by(start, end, kind)]
        done = end
    return "".join([*parts, text[done:]])
