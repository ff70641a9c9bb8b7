"""Compares headers without regard to letter case, spaces or punctuation."""

import re
import unicodedata

_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W_]+")


def words(header: str) -> list[str]:
    """`ContextTokens`, `context_tokens` and ` Context tokens` are all ["context", "tokens"]."""
    return _WORD.findall(_HUMP.sub(" ", unicodedata.normalize("NFKC", header)).lower())


def fold(header: str) -> str:
    """The words run together, since `CONTEXTTOKENS` no longer shows where they part."""
    return "".join(words(header))
