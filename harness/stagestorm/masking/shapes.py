"""Masks secrets by their well-known formats, so even those that only the target knew are hidden."""

import re
from functools import lru_cache

from stagestorm.masking.names import is_secret_name, looks_random

MASK = "***"

URL_PASSWORD = re.compile(r"(://[^/\s:]*:)([^/\s]+)(?=@)")
PRIVATE_KEY_START = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY")
PRIVATE_KEY_END = re.compile(rb"-----END [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----")

# The body must have a digit, or `sk-learn-…` would count as a key.
_BODY = r"(?=[\w-]{0,64}\d)[\w-]{20,}"
# Maps each key's prefix to the pattern of the rest.
_KEYS = {
    "sk-": _BODY,  # OpenAI, Anthropic, DeepSeek, OpenRouter, Langfuse
    "sk_": r"(?:live|test)_\w{16,}",  # Stripe
    "rk_": r"(?:live|test)_\w{16,}",
    "whsec_": r"\w{24,}",
    "AKIA": r"[A-Z0-9]{16}",  # AWS
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{30,}",  # Google
    "ya29.": r"[\w.-]{20,}",
    "GOCSPX-": r"[\w-]{20,}",
    "gh": r"[pousr]_[A-Za-z0-9]{20,}",  # GitHub
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w-]{20,}",  # GitLab
    "xox": r"[abeprs]-[\w-]{10,}",  # Slack
    "xapp-": _BODY,
    "hooks.slack.com/": r"(?:services|workflows|triggers)/[\w/]{12,}",
    "hf_": r"[A-Za-z0-9]{30,}",  # Hugging Face
    "gsk_": r"[A-Za-z0-9]{30,}",  # Groq
    "r8_": r"[A-Za-z0-9]{30,}",  # Replicate
    "npm_": r"[A-Za-z0-9]{30,}",
    "xai-": r"[A-Za-z0-9]{30,}",
    "pplx-": r"[A-Za-z0-9]{30,}",  # Perplexity
    "nvapi-": _BODY,  # NVIDIA
    "pcsk_": _BODY,  # Pinecone
    "lsv2_": _BODY,  # LangSmith
    "tvly-": _BODY,  # Tavily
    "SG.": r"[\w-]{16,}\.[\w-]{16,}",  # SendGrid
    "eyJ": r"[\w-]{8,}+\.[\w.-]{10,}[\w-]",  # JSON Web Tokens
}
# A key starts a word, or follows an escape such as `\n` or `%20`. The look-behind comes after the
# prefix, so the search can skip ahead to a character that may start a prefix.
_KEY = re.compile(
    "|".join(
        rf"{start}(?:(?<![\w-]{start})|(?<=\\[nrt]{start})|(?<=%\w\w{start})){rest}"
        for start, rest in zip(map(re.escape, _KEYS), _KEYS.values(), strict=True)
    ),
    re.ASCII,
)
# A private key that was cut short has no END line.
_PRIVATE_KEY = re.compile(
    PRIVATE_KEY_START.pattern.decode()
    + r"[A-Z ]{0,6}-----(?:(?:[^-]|-(?!----)){0,16384}+"
    + PRIVATE_KEY_END.pattern.decode()
    + r"|(?:(?:\s|\\[nr])*+[\w+/=]{16,})*)"
)
_QUERY_VALUE = re.compile(r"([?&]([\w-]{1,64})=)([^\s&#'\"]+)")
# The value of a header, a setting or a connection string. The search starts at the `=` or `:`,
# because few of those follow one of these names.
_NAME_ENDS = (
    *("password", "passwd", "pwd", "api_key", "api-key", "apikey", "secret", "accountkey"),
    *("access_key", "accesskey", "access_token", "auth_token", "auth-token"),
)
_NAMED_VALUE = re.compile(
    r"([=:](?:(?<=[dytnDYTN].)|(?<=['\"].))(?i:"
    + "|".join(rf"(?<={end}{quote}.)" for end in _NAME_ENDS for quote in ("", "['\"]", r'\\"'))
    + r") ?(?:b?\\?['\"])?)(\{[^{}\n]{1,256}\}|[^\s;,&'\"\\)}]+)"
)
_SCHEME_VALUE = re.compile(r"(B(?:earer|asic) )([\w.~+/=-]{12,})")
_MAX_CACHED_LENGTH = 2000
_VARIABLES = re.compile(r"\{?(\$\{\w+\}?)+\}?")


def mask_shapes(text: str) -> str:
    """Short texts are cached, because the same few messages repeat under load."""
    return _masked_cached(text) if len(text) <= _MAX_CACHED_LENGTH else _masked(text)


def _masked(text: str) -> str:
    text = _PRIVATE_KEY.sub(MASK, text) if "-----" in text else text
    text = _KEY.sub(MASK, text)
    text = _SCHEME_VALUE.sub(_if_random, text) if "B" in text else text
    text = _NAMED_VALUE.sub(_if_random, text)
    text = _QUERY_VALUE.sub(_if_named, text) if "=" in text else text
    return URL_PASSWORD.sub(_unless_variable, text) if "@" in text else text


_masked_cached = lru_cache(maxsize=256)(_masked)


def after_cut(text: bytes) -> bytes:
    """The safe part of a text whose start was cut off, perhaps in the middle of a secret."""
    _, newline, rest = text.partition(b"\n")
    rest = rest if newline and rest.strip() else text.partition(b" ")[2]
    end = PRIVATE_KEY_END.search(rest, 0, 16384)
    return rest[end.end() :] if end and not PRIVATE_KEY_START.search(rest, 0, end.end()) else rest


def _if_random(found: re.Match[str]) -> str:
    value = found[2].strip("{}") if "'" not in found[2] and '"' not in found[2] else ""
    return _unless_variable(found) if looks_random(value) else found[0]


def _if_named(found: re.Match[str]) -> str:
    is_hidden = is_secret_name(found[2]) or (found[2] == "key" and looks_random(found[3]))
    return found[1] + MASK if is_hidden and not _VARIABLES.fullmatch(found[3]) else found[0]


def _unless_variable(found: re.Match[str]) -> str:
    return found[0] if _VARIABLES.fullmatch(found[2]) else found[1] + MASK
