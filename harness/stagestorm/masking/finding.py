"""Finds the secret values in settings, variables, `.env` files and headers."""

import base64
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from stagestorm.masking.names import is_secret, is_secret_name, looks_random, may_hold_a_secret
from stagestorm.masking.shapes import URL_PASSWORD

MIN_UNSTATED = 8
"""The shortest secret outside the plan. `USE_TOKEN=yes` is far likelier than a key so short."""

# `user:password@host:port`, and a token that stands alone where a URL's user would.
_BARE_PASSWORD = re.compile(r"\A[^/\s:@]*:([^/\s]+)@[^/\s@]+:\d+\Z")
_URL_TOKEN = re.compile(r"https?://([^/\s:@]{8,}):?@")
_URL_LOGIN = re.compile(r"(?i)https?://([^/\s]+)@")
# A password with an unescaped `/`. Digits alone before the `/` are a port.
_SLASHED_PASSWORD = re.compile(r"\A[\w+.-]+://[^/\s:\[]*:(?!\d+/|\{port\})(\S+)@[^\s@]+\Z")
# Clients take a proxy's address with or without a scheme, and any character in its password.
_PROXY_LOGIN = re.compile(r"\A(?:\w+://)?+([^:]*:(.+))@[^@]+\Z")
_URL = re.compile(r"(?i)https?://(?P<host>[^/\s]+)(?P<path>/[^\s?]+)\S*")
_LOOPBACK = re.compile(r"localhost|127\.|\[::1\]|\{host\}")
_HEADER = re.compile(r"(?<![\w-])([\w-]{1,64}): +(?:(?i:bearer|basic|token) +)?([^\s'\"]+)")
# A connection string puts a value in braces or quotes if it holds a `;`.
_ASSIGNMENT = re.compile(
    r"(?<![\w-])([\w-]{1,64})=(?:(?:Bearer|Basic) )?"
    r"(?:\{((?:[^}]|\}\}){1,256})\}|'([^']{1,256})'|\"([^\"]{1,256})\"|([^\s&;'\"]+))"
)
_PASSWORD_WITH_SPACES = re.compile(r"(?i);\s*(?:password|pwd)\s*=\s*([^;{'\"\n]+)")
_JSON_MEMBER = re.compile(r'"([\w-]{1,64})"\s*:\s*"([^"]+)"')
_FLAG = re.compile(r"--([\w-]{1,64})\s+['\"]?([^\s'\"]+)")
_SCHEME = re.compile(r"(?i)(bearer|basic|token|api-?key|key|bot)\s+(\S+)")
_SESSION = re.compile(r"(?i)sess|sid$")
_ENV_FILES = (".env", ".env.*", "*.env")
_TEMPLATES = (".example", ".sample", ".template", ".dist")
_MAX_ENV_FILE_BYTES = 2**20
_MIN_IN_A_PATH = 16


def basic_credentials(login: str) -> str:
    """What follows `Basic` in an Authorization header, for a URL's `user:password`."""
    return base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:")).decode()


def in_settings(data: Any, name: object = "") -> Iterator[str]:
    if isinstance(data, Mapping):
        for key, value in data.items():
            yield from in_settings(value, key)
    elif isinstance(data, list) and len(data) == 2 and str(name).lower().endswith("auth"):
        # A user and a password, as requests, httpx and Elasticsearch's client take them.
        yield from in_settings(data[1], "password")
        yield base64.b64encode(f"{data[0]}:{data[1]}".encode(errors="replace")).decode()
    elif isinstance(data, list):
        for before, item in zip([None, *data], data, strict=False):
            # In a command given as a list, a flag names the word after it.
            is_flag = isinstance(before, str) and re.fullmatch(r"--[\w-]+", before)
            yield from in_settings(item, before if is_flag else name)
    elif isinstance(data, str | int):
        yield from in_value(str(name), str(data))


def in_value(name: str, value: str, *, by_looks: bool = False) -> Iterator[str]:
    """The value, if it is a secret, and each secret that is a part of it."""
    if scheme := _SCHEME.fullmatch(value):
        is_bearer = scheme[1] == "Bearer" and is_secret("bearer", scheme[2])
        if is_bearer or is_secret(name, scheme[2], by_looks=by_looks):
            yield from (scheme[2], *_basic_password(*scheme.groups()))
    elif is_secret(name, value, by_looks=by_looks):
        yield value.strip()
        # Several keys, as `API_KEYS` holds, or a user and a password.
        yield from filter(looks_random, re.split(r"[,:]", value) if "://" not in value else ())
    elif url := _URL.fullmatch(value):
        yield from _in_path(name, url, by_looks)
    yield from (password for _, password in URL_PASSWORD.findall(value))
    yield from _BARE_PASSWORD.findall(value)
    yield from _SLASHED_PASSWORD.findall(value)
    if name.lower().endswith("proxy") and (login := _PROXY_LOGIN.match(value)):
        yield from (login[2], basic_credentials(login[1]))
    yield from (user for user in _URL_TOKEN.findall(value) if len(user) >= 16 or looks_random(user))
    yield from map(basic_credentials, _URL_LOGIN.findall(value))
    yield from map(str.strip, _PASSWORD_WITH_SPACES.findall(value))
    # Look for headers only in a command. In a prompt, "password: " is followed by an ordinary word.
    headers = _HEADER.findall(value) if name in ("command", "--header") else []
    assigned = [(key, "".join(spellings)) for key, *spellings in _ASSIGNMENT.findall(value)]
    for key, part in (*assigned, *_JSON_MEMBER.findall(value), *_FLAG.findall(value), *headers):
        is_in_query = key == "key" and "?key=" in value.replace("&", "?")
        is_cookie = name.lower().endswith("cookie") and (_SESSION.search(key) or looks_random(part))
        if is_in_query or is_cookie or is_secret(key, part):
            yield from (part, part.replace("}}", "}"))


def in_variables(variables: Iterable[tuple[str, str]], *, by_looks: bool = False) -> Iterator[str]:
    for name, value in variables:
        found = in_value(name, value, by_looks=by_looks)
        yield from (secret for secret in found if len(secret) >= MIN_UNSTATED)


def in_header(name: str, value: str) -> Iterator[str]:
    """A cookie's header is not a secret as a whole: it may hold only `theme=dark`."""
    found = in_variables([(name, value)])
    return (secret for secret in found if secret != value or not name.endswith("cookie"))


def env_file_variables(folders: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The variables in the `.env` files of these folders and their parents, as loaders search."""
    # Imported here, so that a target's processes load it only if the target does.
    from dotenv.parser import parse_stream

    files: set[Path] = set()
    for folder in map(Path, folders):
        files.update(path for pattern in _ENV_FILES for path in folder.glob(pattern))
        files.update(parent / ".env" for parent in folder.absolute().parents)
    for path in files:
        with suppress(OSError):
            is_small_file = path.is_file() and path.stat().st_size <= _MAX_ENV_FILE_BYTES
            if is_small_file and path.suffix not in _TEMPLATES:
                lines = parse_stream(io.StringIO(path.read_text("utf-8-sig", "surrogateescape")))
                yield from ((line.key, line.value) for line in lines if line.key and line.value)


def _in_path(name: str, url: re.Match[str], by_looks: bool) -> Iterator[str]:
    """A webhook's path is its password, and some APIs take their key there."""
    is_webhook = may_hold_a_secret(name) and "webhook" in name.lower()
    if is_webhook and not _LOOPBACK.match(url["host"]):
        yield url[0]
    if is_webhook or is_secret_name(name) or by_looks:
        parts = (part for part in url["path"].split("/") if looks_random(part))
        yield from (part for part in parts if is_webhook or len(part) >= _MIN_IN_A_PATH)


def _basic_password(scheme: str, encoded: str) -> Iterator[str]:
    with suppress(ValueError):
        if scheme.lower() == "basic":
            user, _, password = base64.b64decode(encoded).decode().partition(":")
            yield password or user
