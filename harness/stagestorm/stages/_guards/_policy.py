"""Lets a request through only when a policy service has said, in so many words, that it may."""

import asyncio
import re
import unicodedata
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext

from stageflow import StageCancellationRequested, StageContext, StageKind, StageOutput

from stagestorm.stages._breaker import CircuitBreaker
from stagestorm.stages._failure import failure
from stagestorm.stages._guards._disguises import readings
from stagestorm.stages._guards._folding import fold
from stagestorm.stages._guards._outputs import GuardSource, block
from stagestorm.stages._wrapper import describe, require

# Chinese, Japanese and Korean run on with no spaces, so their characters end a word.
_WORD = re.compile(r"[^\W\d_\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]{4,}+")
_LOOK_LIKE_LATIN = ("CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE", "COPTIC", "LISU", "CANADIAN")
_SHORT_CHARS = 2_000
"""Up to here, making the readings takes a few milliseconds."""
_MAX_READINGS = 256
_MAX_GROWTH = 25


class NoVerdictError(Exception):
    """The service answered, but with neither a yes nor a no."""


class PolicyGuard:
    """Asks a policy service about the input, and fails closed.

        async def ask(texts):
            reply = await client.post(POLICY_URL, json={"texts": texts})
            return reply.json()["decisions"]          # such as ["allow", "deny"]

        guard = PolicyGuard(ask, timeout_s=0.5, breaker=CircuitBreaker("policy"))

    The service is asked about the text as written and about each reading of it with character
    tricks undone. One `deny` cancels the run. Anything short of an `allow` for every reading
    fails it: an error, a timeout, an empty reply, an unknown word.

    Args:
        ask: Gets the readings, and returns `allow` or `deny` for each.
        read: `STAGE.KEY` of a text to check in place of the input, such as a model's answer.
            Either way, the output has it as `text`.
        timeout_s: How long `ask` may take.
        breaker: While it is open the guard fails at once, without asking.
        max_chars: A longer text is blocked unread.
    """

    name = "policy_guard"
    kind = StageKind.GUARD

    def __init__(
        self,
        ask: Callable[[list[str]], Awaitable[Sequence[str]]],
        *,
        read: str | None = None,
        timeout_s: float = 2.0,
        breaker: CircuitBreaker | None = None,
        max_chars: int = 20_000,
    ) -> None:
        require(callable(ask), "ask", ask, "an async function of a list of texts")
        require(timeout_s > 0, "timeout_s", timeout_s, "more than 0")
        require(max_chars >= 1, "max_chars", max_chars, "at least 1")
        self._ask = ask
        self._source = GuardSource("read", read)
        self._timeout_s = timeout_s
        self._breaker = breaker
        self._max_chars = max_chars
        self._max_asked_chars = _MAX_GROWTH * max(max_chars, _SHORT_CHARS)

    async def execute(self, ctx: StageContext) -> StageOutput:
        text = self._source.text(ctx, self._max_chars)
        if isinstance(text, StageOutput):
            return text
        if _has_unknown_look_alike(text):
            return block(
                "A word mixes Latin letters with those of another alphabet.",
                code="disguised_text",
                hint="Write each word in one alphabet.",
            )
        is_short = len(text) <= _SHORT_CHARS
        texts = readings(text) if is_short else await asyncio.to_thread(readings, text)
        # Else one sender could make the service time out, and so open the breaker for everyone.
        if len(texts) > _MAX_READINGS or sum(map(len, texts)) > self._max_asked_chars:
            return block(
                "The text can be read in too many ways to check.",
                code="disguised_text",
                hint="Send less text that is encoded or spelt out.",
            )
        try:
            with self._breaker.protect(ctx) if self._breaker else nullcontext():
                is_allowed = await self._is_allowed(texts)
        except StageCancellationRequested:
            raise
        except Exception as error:
            return failure(
                f"The policy service gave no verdict. {describe(error)}",
                code="policy_unavailable",
                hint="Nothing was let through. Send it again once the service is back.",
                cause=type(error).__name__,
            )
        if is_allowed:
            return StageOutput.ok(text=text)
        return block("The policy forbids this.", code="policy_denied", hint="Do not send it again.")

    async def _is_allowed(self, texts: list[str]) -> bool:
        asked = len(texts)
        async with asyncio.timeout(self._timeout_s):
            decisions: object = await self._ask(texts)
        if isinstance(decisions, list | tuple):
            if "deny" in decisions:
                return False
            if list(decisions) == ["allow"] * asked:
                return True
        raise NoVerdictError(f"Expected allow or deny for {asked} text(s), got {decisions!r:.80}.")


def _has_unknown_look_alike(text: str) -> bool:
    """No table holds every look-alike, and the service would not know the word either."""
    return not text.isascii() and any(
        sum(map(str.isascii, word)) >= 2 and any(map(_may_pass_for_latin, fold(word)))
        for word in _WORD.findall(text)
    )


def _may_pass_for_latin(letter: str) -> bool:
    is_micro = letter == "\u03bc"
    return not is_micro and unicodedata.name(letter, "").startswith(_LOOK_LIKE_LATIN)
