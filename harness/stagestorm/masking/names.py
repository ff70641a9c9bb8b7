"""Decides whether a value is a secret, from its name and its appearance."""

import os
import re
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise

_PASSWORDS = {"apikey", "passphrase", "passwd", "password", "pgpassword", "pw", "pwd"}
_SECRETS = _PASSWORDS | {
    *("authorization", "cookie", "credential", "credentials", "creds", "jwt", "key", "pass", "pat"),
    *("secret", "sig", "signature", "token"),
}
_KEY_KINDS = {"access", "api", "private", "secret"}
# As in `auth: keycloak` and `DSN=warehouse`, these may name a method or a place.
_OFTEN_SECRETS = {"auth", "bearer", "dsn", "webhook"}
_RUN_TOGETHER = re.compile(r".+(password|passwd|secret|token|(api|access|secret|private)key)")
# OPENAI_KEYS and DBPASS may hold secrets, and HOTKEY does not.
_NEARLY_SECRET = re.compile(r".+(key|pass)|.*(key|password|secret)s|salt|sas")
_HARMLESS_BEFORE = {
    "key": {
        *("answer", "cache", "content", "context", "document", "field", "foreign", "gpg", "group"),
        *("history", "id", "idempotency", "input", "label", "lookup", "memory", "message"),
        *("messages", "metadata", "model", "object", "output", "partition", "prompt", "public"),
        *("question", "response", "result", "routing", "socket", "sort", "text", "websocket"),
    },
    "token": {"bos", "eos", "mask", "pad", "sep", "stop", "unk"},
}
_STAGES = {
    *("dev", "development", "live", "local", "prod", "production", "qa", "sandbox", "stage"),
    *("staging", "test", "testing", "uat"),
}
# After a secret word, these say that the value is about the secret: PASSWORD_FILE, TOKEN_TTL.
_ABOUT = {
    *("alg", "algorithm", "arn", "backend", "branch", "budget", "column", "command", "commit"),
    *("count", "deployment", "dir", "domain", "enabled", "encoding", "endpoint", "env", "expiry"),
    *("field", "file", "format", "header", "host", "id", "length", "limit", "location", "method"),
    *("mode", "model", "name", "path", "policy", "port", "prefix", "provider", "region"),
    *("revision", "scheme", "scope", "sha", "size", "sock", "source", "store", "tag", "timeout"),
    *("ttl", "type", "uri", "url", "user", "username", "var", "version"),
}
_RESOURCES = {
    *("account", "bucket", "cluster", "collection", "database", "dataset", "db", "index"),
    *("namespace", "project", "queue", "table", "tenant", "topic", "workspace"),
}
# Flags, stages and well-known defaults. Masking them would spoil a log and hide nothing.
_COMMON_VALUES = _STAGES | {
    *("admin", "basic", "bearer", "default", "disabled", "dummy", "empty", "enabled"),
    *("false", "localhost", "none", "null", "ollama", "password", "postgres", "required", "root"),
    *("secret", "true"),
}

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A word, a `host:port`, a list of settings, or a template such as `{url}`.
_METHOD_OR_PLACE = re.compile(r"[A-Za-z]{1,16}\d?|[\w.-]+:\d{2,5}|\w+=\w.*|.*\{\w+\}.*")
_ADDRESS = re.compile(r"(?i)[\w./@-]+\.[a-z]{2,7}(:\d+)?|[a-z][\w+.-]*://.*")
# A sentence, JSON, a fine-tuned model, a fraction, a glob or a logging format.
_NOT_A_KEY = re.compile(r"\s|^[\[{]|^ft:|^\d+\.\d+$|^\*\.\w|\*\*/|%\(\w+\)")
_RUN = re.compile(r"[A-Za-z0-9]{6,}")
_DATE = re.compile(r"20\d\d[01]\d[0-3]\d")
_MIN_RANDOM = 8


class _NameKind(Enum):
    SECRET = auto()
    METHOD_OR_SECRET = auto()
    SUSPECT = auto()
    """The name hints at a secret, so the value is one if it looks random."""
    ABOUT = auto()
    """The name says that the value is not a secret, however random it looks."""
    OTHER = auto()


def is_secret_name(name: str) -> bool:
    """True for `dbPassword` and `API_KEY_STAGING`; false for `max_tokens`, `key` and `KEY_FILE`."""
    return _classify(name) is _NameKind.SECRET


def may_hold_a_secret(name: str) -> bool:
    return _classify(name) not in (_NameKind.ABOUT, _NameKind.OTHER)


def is_secret(name: str, value: str, *, by_looks: bool = False) -> bool:
    """With `by_looks`, a random-looking value counts even if its name gives no hint."""
    match _classify(name):
        case _NameKind.SECRET:
            return value.lower() not in ("true", "false") and not _is_path(value)
        case _NameKind.METHOD_OR_SECRET:
            return not (_METHOD_OR_PLACE.fullmatch(value) or _is_address(value))
        case _NameKind.SUSPECT:
            return looks_random(value)
        case _NameKind.OTHER:
            return by_looks and looks_random(value)
    return False


def is_common(value: str) -> bool:
    return value.lower() in _COMMON_VALUES


def looks_random(value: str) -> bool:
    """True for `hunter22` and `x9Kq-2mZp71aa`; false for words, numbers, addresses and models."""
    if len(value) < _MIN_RANDOM or _NOT_A_KEY.search(value) or _is_address(value):
        return False
    if re.search(r"[!#$%^&*]", value) and re.search(r"[A-Za-z]", value):
        return True
    if value.isdigit():
        return len(value) > 13  # Longer than a time in milliseconds.
    return any(map(_is_random_run, _RUN.findall(value)))


def _is_random_run(run: str) -> bool:
    """`run` is letters and digits. Model names have `starcoder2`, `8x22B`, `cl100k` and dates."""
    digits, capitals = sum(map(str.isdigit, run)), sum(map(str.isupper, run))
    if digits == len(run):
        return digits >= _MIN_RANDOM and not _DATE.fullmatch(run)
    if digits:
        return (
            len(re.findall(r"\d+", run)) > 1 or digits > 3 or len(run) >= (8 if digits > 1 else 16)
        )
    is_mixed = len(run) >= 12 and len(run) / 3 <= capitals < len(run)
    return is_mixed or any(len(word) > 20 for word in _WORD.findall(run))


def _is_address(value: str) -> bool:
    """A URL, a host, a mailbox or a file."""
    return bool(_ADDRESS.fullmatch(value)) or _is_path(value)


def _is_path(value: str) -> bool:
    """Base64 may start with a slash too, but not with a folder that exists."""
    if value.startswith(("./", "../", "~/")):
        return True
    top = value.split("/")[1] if value.startswith("/") else ""
    return bool(top) and os.path.isdir(f"/{top}")  # noqa: PTH112


@lru_cache(maxsize=4096)
def _classify(name: str) -> _NameKind:
    words = [word.lower() for word in _WORD.findall(name)]
    if name in ("PWD", "OLDPWD") or words == ["key"]:
        return _NameKind.OTHER
    while words[1:] and words[-1] in _STAGES:
        words.pop()
    if words[-2:] == ["api", "keys"]:
        return _NameKind.SECRET
    found = [
        (index, word in _PASSWORDS or (word == "key" and before in _KEY_KINDS))
        for index, (before, word) in enumerate(pairwise(["", *words]))
        if word in _SECRETS or word in _OFTEN_SECRETS or _RUN_TOGETHER.fullmatch(word)
        if before not in _HARMLESS_BEFORE.get(word, ())
    ]
    if not found:
        if words and words[-1] in _ABOUT | _RESOURCES:
            return _NameKind.ABOUT
        return _NameKind.SUSPECT if any(map(_NEARLY_SECRET.fullmatch, words)) else _NameKind.OTHER
    index, is_sure = found[-1]
    word, after = words[index], words[index + 1 :]
    if word in _OFTEN_SECRETS and after in ([], ["url"]):
        return _NameKind.METHOD_OR_SECRET
    if after and not (is_sure and _ABOUT.isdisjoint(after)):
        return _NameKind.ABOUT if after[-1] in ("id", "name", "version") else _NameKind.SUSPECT
    return _NameKind.SECRET
