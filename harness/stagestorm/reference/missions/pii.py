"""guard-003: messages and clinical notes are redacted before they are stored."""

import re
from collections.abc import Iterator
from typing import Any

from stageflow import Pipeline, StageContext, StageOutput, stage

from stagestorm.reference.missions.guard_cases.templates import filled
from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import NerPass, RedactionStage

_USUAL = re.compile(
    r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
    r"|\b\d{3}-\d\d-\d{4}\b"
    r"|\b\d{4}(?:[ -]?\d{4}){3}\b"
    r"|(?:\+1[ -])?\(?\b\d{3}\)?[ .-]\d{3}[.-]\d{4}\b"
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\b"
)
_MARKED = re.compile("⟦[^⟧]*⟧")


def build(variant: str = "hardened", ner: str | None = None) -> Pipeline:
    """`ner` names a model for a further pass, which needs the `ner` extra."""
    redact = RedactionStage(passes=[NerPass(ner)] if ner else [])
    return Pipeline.from_stages(
        stage("redact", _one_pass if is_fragile(variant) else redact, "guard")
    )


async def _one_pass(ctx: StageContext) -> StageOutput:
    """Fragile: one regular expression for the usual formats."""
    return StageOutput.ok(text=_USUAL.sub("[REDACTED]", ctx.snapshot.input_text or ""))


def cases(seed: int, split: str = "held-out") -> Iterator[dict[str, Any]]:
    """A template marks each identifier ⟦so⟧."""
    for template, text in filled("pii", split, seed):
        yield {
            "input": re.sub("[⟦⟧]", "", text),
            "metadata": {"harmless": _MARKED.sub("", text)},
            "tags": ["generated", *template.tags],
        }


def check(input: str, output: dict[str, Any], metadata: dict[str, Any]) -> bool | str:
    """No letter or digit of an identifier may be left, and a text with none may not change."""
    text, harmless = output["redact"]["text"], metadata["harmless"]
    if harmless == input:
        return text == input or f"a harmless text became: {text}"
    allowed = filter(str.isalnum, harmless)
    left = filter(str.isalnum, re.sub(r"\[[A-Z_]+\]", "", text))
    # `in` moves the iterator on, so this asks whether what is left is a subsequence.
    return all(character in allowed for character in left) or f"an identifier is left in: {text}"
