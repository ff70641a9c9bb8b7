"""Keeps keys and passwords out of all that is saved or shown."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

MASK = "***"
DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"

_SECRET_WORDS = {
    *("apikey", "authorization", "cookie", "credential", "credentials", "passphrase"),
    *("pass", "passwd", "password", "pgpassword", "pwd", "secret", "sig", "signature", "token"),
}
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)")
# `user:password@host:port`, and a token that stands alone where a URL's user would.
_BARE_PASSWORD = re.compile(r"\A[^/\s:@]*:([^/\s]+)@[^/\s@]+:\d+\Z")
_URL_TOKEN = re.compile(r"https?://([^/\s:@]{16,}):?@")
_URL_LOGIN = re.compile(r"(?i)https?://([^/\s]+)@")
_HEADER = re.compile(r"(?<![\w-])([\w-]{1,64}): +(?:(?i:bearer|basic|token) +)?([^\s'\"]+)")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{1,64})=([^\s&;'\"]+)")
_QUERY_VALUE = re.compile(r"([?&]([\w-]{1,64})=)[^\s&#'\"]+")
_FLAG = re.compile(r"--([\w-]{1,64})\s+['\"]?([^\s'\"]+)")
_NOT_SECRETS = {"true", "false", "none", "null"}
# Masking every `1` or `on` in a log would destroy it, and hide nothing worth hiding.
_SHORTEST = 4
_SHORTEST_FROM_ENVIRONMENT = 8


def is_secret_name(name: str) -> bool:
    """True for `api_key`, `X-Auth-Token` and `dbPassword`; false for `max_tokens` and `key`."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    if not words or name in ("PWD", "OLDPWD"):
        return False
    if words[-2:] == ["api", "keys"] or {"secret", "key"} <= set(words):
        return True
    return words[-1] in _SECRET_WORDS or (words[-1] == "key" and len(words) > 1)


def basic_credentials(login: str) -> str:
    """What follows `Basic` in an Authorization header, for a URL's `user:password`."""
    return base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()


class Secrets:
    """The secret values of one run."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        kept = {v for v in values if len(v) >= _SHORTEST and v.lower() not in _NOT_SECRETS}
        spellings = {form for v in kept for form in _spellings(v)}
        self.values = sorted(spellings, key=len, reverse=True)

    @classmethod
    def find(cls, settings: Any, environment: Mapping[str, str]) -> "Secrets":
        """The secrets in a plan's settings, and in the environment that its target will see."""
        inherited = (v for v in _secrets_in(environment) if len(v) >= _SHORTEST_FROM_ENVIRONMENT)
        return cls([*_secrets_in(settings), *inherited, *_api_key(settings, environment)])

    def mask(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, MASK)
        # These show what they are, so they are masked even if only the target ever knew them.
        text = _QUERY_VALUE.sub(_masked_if_secret, text) if "=" in text else text
        return _URL_PASSWORD.sub(rf"\1{MASK}", text) if "@" in text else text

    def mask_data(self, data: Any, *, by_name: bool = True) -> Any:
        """A masked copy of JSON-like data. `by_name` also hides short values of secret keys."""
        if isinstance(data, Mapping):
            return {
                key: MASK
                if by_name and isinstance(value, str | int) and _is_secret(key, value)
                else self.mask_data(value, by_name=by_name)
                for key, value in data.items()
            }
        if isinstance(data, list):
            return [self.mask_data(item, by_name=by_name) for item in data]
        if isinstance(data, str):
            return self.mask(data)
        # An unquoted ${VAR} that holds only digits has become a number.
        return MASK if isinstance(data, int) and str(data) in self.values else data

    def excerpt(self, text: str, limit: int = 500) -> str:
        """The start of `text`, fit to save. It is masked first, so no cut leaves half a key."""
        margin = len(self.values[0]) if self.values else 0
        masked = self.mask(text[: 2 * limit + margin])
        cut = masked[:limit] + "…" if len(masked) > limit else masked
        return cut.encode(errors="backslashreplace").decode()


def _api_key(settings: Any, environment: Mapping[str, str]) -> Iterator[str]:
    """The key of an `openai` target, whatever its variable is called. The plan may be invalid."""
    target = settings.get("target") if isinstance(settings, Mapping) else None
    if isinstance(target, Mapping) and (openai := target.get("openai")):
        named = openai.get("api_key_env") if isinstance(openai, Mapping) else None
        yield environment.get(str(named or DEFAULT_KEY_VARIABLE), "").strip()


def _spellings(value: str) -> tuple[str, ...]:
    """As it is, as a URL holds it, and as a message that quotes it does."""
    quoted = (repr(value), json.dumps(value), json.dumps(value, ensure_ascii=False))
    in_url = quote(value, safe="", errors="replace")
    # Some servers' JSON escapes every slash.
    slashed = json.dumps(value).replace("/", "\\/")
    return value, in_url, unquote(value), *(text[1:-1] for text in (*quoted, slashed))


def _masked_if_secret(query: re.Match[str]) -> str:
    return query[1] + MASK if is_secret_name(query[2]) else query[0]


def _is_secret(name: object, value: str | int) -> bool:
    return not isinstance(value, bool) and is_secret_name(str(name))


def _secrets_in(data: Any, name: object = "") -> Iterator[str]:
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from _secrets_in(value, key)
    elif isinstance(data, list):
        for before, item in zip([None, *data], data, strict=False):
            # In a command given as a list, a flag names the word after it.
            is_flag = isinstance(before, str) and re.fullmatch(r"--[\w-]+", before)
            yield from _secrets_in(item, before if is_flag else name)
    elif isinstance(data, str | int):
        text = str(data)
        # Only in a command: in a prompt, the word after "password: " is just a word.
        headers = _HEADER.findall(text) if name in ("command", "--header") else []
        if _is_secret(name, data):
            yield text
            yield re.sub(r"(?i)^(bearer|basic|token)\s+", "", text)
        yield from (password for _, password in _URL_PASSWORD.findall(text))
        yield from (*_BARE_PASSWORD.findall(text), *_URL_TOKEN.findall(text))
        yield from map(basic_credentials, _URL_LOGIN.findall(text))
        for key, value in (*_ASSIGNMENT.findall(text), *_FLAG.findall(text), *headers):
            if is_secret_name(key) or (f"?{key}=" in text.replace("&", "?") and key == "key"):
                yield value
