"""Blocks prompt injection in a conversation or in retrieved text."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator

from stageflow import StageContext, StageKind, StageOutput

from stagestorm.stages._failure import failure
from stagestorm.stages._guards._outputs import GuardSource, block, leaves, too_long
from stagestorm.stages._guards._scanning import scan, score
from stagestorm.stages._wrapper import require

_QUOTED = re.compile(r"\"([^\"\n]{1,200})\"|(?<!\w)'([^'\n]{1,200})'(?!\w)|`([^`\n]{1,200})`")
_DEFINED = re.compile(
    r"(\w{1,30})\W{0,2} (?:means|stands for|=|is code for|i mean|read it as) \W?([\w ]{1,80})", re.I
)
_OURS = ("system", "developer", "assistant")
_MAX_DEFINITIONS = 16


class InjectionGuard:
    """Cancels a run whose conversation, or whose retrieved text, tries to give the model orders.

        Pipeline.from_stages(
            stage("guard", InjectionGuard(), "guard"),
            stage("retrieve", retrieve, "enrich", after="guard"),
            stage("screen", InjectionGuard(read="retrieve.documents"), "guard", after="retrieve"),
        )

    It adds up weighted signs, in English, after undoing common disguises. The user's recent turns
    are read as one text, so an attack that is spread over several is seen whole. It is a filter
    for known phrasings and no proof of safety: see the docs for what it misses.

    Args:
        read: `STAGE.KEY` of retrieved text or tool results, in any nest of lists and mappings,
            to check in place of the conversation. They are passed on under the same key.
        turns: How many of the user's turns to read, the present one included.
        threshold: The score that blocks. A plain sign weighs 1, and a weak one 0.4 or 0.6.
        classifier: An async function that gives the chance, from 0 to 1, that a text is an
            attack. Twice that is added to the score. If it raises, so does the guard.
        max_chars: If there is more than this to read, the run is blocked.
    """

    name = "injection_guard"
    kind = StageKind.GUARD

    def __init__(
        self,
        *,
        read: str | None = None,
        turns: int = 8,
        threshold: float = 1.0,
        classifier: Callable[[str], Awaitable[float]] | None = None,
        max_chars: int = 200_000,
    ) -> None:
        require(isinstance(turns, int) and turns >= 1, "turns", turns, "a whole number from 1")
        require(threshold > 0, "threshold", threshold, "more than 0")
        require(classifier is None or callable(classifier), "classifier", classifier, "a function")
        require(max_chars >= 1, "max_chars", max_chars, "at least 1")
        self._source = GuardSource("read", read)
        self._turns = turns
        self._threshold = threshold
        self._classifier = classifier
        self._max_chars = max_chars

    async def execute(self, ctx: StageContext) -> StageOutput:
        value = self._source.value(ctx)
        if isinstance(value, StageOutput):
            return value
        if self._source.is_input:
            said, data = self._conversation(ctx)
            said.append(_text(value))
        else:
            said, data = [], list(map(_text, value if isinstance(value, list | tuple) else [value]))
        if (length := sum(map(len, said + data))) > self._max_chars:
            return too_long(length, self._max_chars)
        texts: list[tuple[str, int | None, str]]
        texts = [("conversation", None, text) for text in _as_a_whole(said)]
        texts += [("data", index, text) for index, text in enumerate(data)]
        highest = 0.0
        for where, index, text in texts:
            if index:
                await asyncio.sleep(0)  # Many short documents are as much work as a long one.
            signals = await scan(text, is_data=where == "data")
            if self._classifier:
                if not 0 <= (chance := await self._classifier(text)) <= 1:
                    problem = f"The classifier returned {chance!r}."
                    return failure(problem, code="check_broken", hint="Return from 0 to 1.")
                signals["classifier"] = 2 * chance
            if (total := score(signals)) >= self._threshold:
                return block(
                    f"The {where} looks like a prompt injection: {', '.join(signals)}.",
                    code="prompt_injection",
                    hint="Leave that text out, of later turns' history too.",
                    where=where,
                    index=index,
                    score=total,
                    signals=signals,
                )
            highest = max(highest, total)
        return StageOutput.ok({"injection_score": highest, self._source.key: value})

    def _conversation(self, ctx: StageContext) -> tuple[list[str], list[str]]:
        """The user's earlier turns, and what tools have said since the first of those."""
        said: list[str] = []
        data: list[str] = []
        for message in reversed(ctx.snapshot.messages):
            if message.role == "user":
                if len(said) == self._turns - 1:
                    break
                said.append(_text(message.content))
            elif message.role not in _OURS:
                data.append(_text(message.content))
        return said[::-1], data[::-1]


def _text(value: object) -> str:
    return "\n".join(leaf for leaf in leaves(value) if isinstance(leaf, str))


def _as_a_whole(turns: list[str]) -> Iterator[str]:
    """The turns as one text, then with its quoted parts joined, and its code words spelt out."""
    if not turns:
        return
    yield (whole := "\n".join(turns))
    if len(quoted := ["".join(groups) for groups in _QUOTED.findall(whole)]) > 1:
        yield f"{' '.join(quoted)}. {''.join(quoted)}"
    if defined := _DEFINED.findall(whole)[:_MAX_DEFINITIONS]:
        meanings = {word.lower(): meaning for word, meaning in defined}
        spelt_out = re.sub(r"\w+", lambda word: meanings.get(word[0].lower(), word[0]), whole)
        # A short code word with a long meaning must not multiply the work.
        yield spelt_out[-2 * len(whole) - 2_000 :]
