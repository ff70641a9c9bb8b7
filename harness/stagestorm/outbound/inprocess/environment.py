"""Patches how the user's code reads and sets environment variables."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from .imports import after_import
from .policy import PROXY_SWAPS_VARIABLE

_SECRETS_VARIABLE = "STAGESTORM_SECRETS"
# Code may set a variable for each request, or start a process that does.
_MAX_VALUES_PER_NAME = 32
_MAX_FILE_BYTES = 2**21
_MAX_VALUE_CHARACTERS = 2**16


def hide_proxy_variables() -> None:
    """Hides the run's proxy variables from Python's clients, which are guarded at their sockets.

    The variables would only slow them: httpx builds a TLS context for each, in every client. If the
    user has a proxy, the clients do see ours, which gets the host's name and can refuse it.
    `os.environ` is unchanged, for child processes and C libraries.
    """
    environ = _Environ(json.loads(os.environ.get(PROXY_SWAPS_VARIABLE, "{}")))
    after_import("urllib.request", partial(_patch_urllib, environ))
    after_import("dotenv.main", partial(_patch_dotenv, environ))


class _Environ(Mapping[str, str]):
    """The app's own proxy variables. Where it has a proxy, ours is put in front of it."""

    def __init__(self, swaps: dict[str, list[str]]) -> None:
        self._swaps = swaps
        self._defaults: dict[str, str] = {}

    def set_default(self, name: str, value: str) -> None:
        """Records a value that the app would have set if the run had not set the variable."""
        if name in self._swaps and not self._swaps[name][1]:
            self._defaults.setdefault(name, value)

    def __getitem__(self, name: str) -> str:
        value = os.environ[name]
        if name not in self._swaps:
            return value
        ours, instead = self._swaps[name]
        if (apps := self._set_by_app(name)) is not None:
            return _chained(ours, apps)
        # Lower case wins, so our variable must not hide the app's upper-case one.
        if not instead or self._set_by_app(name.upper()) is not None:
            raise KeyError(name)
        return instead

    def _set_by_app(self, name: str) -> str | None:
        value = os.environ.get(name, "")
        is_ours = name in self._swaps and value == self._swaps[name][0]
        return self._defaults.get(name) if is_ours else value

    def __iter__(self) -> Iterator[str]:
        return (name for name in os.environ if name[-6:].lower() == "_proxy" and name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _chained(ours: str, value: str) -> str:
    """Puts the app's proxy in our proxy's password, so the forward proxy can connect to it."""
    login, is_url, address = ours.partition("@")
    if not is_url or not value or value.endswith(f"@{address}"):
        return value
    return f"{login}.{os.fsencode(value).hex()}@{address}"


class _Os:
    def __init__(self, environ: _Environ) -> None:
        self.environ = environ

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)


def _patch_urllib(environ: _Environ, module: Any) -> None:
    # requests, httpx, aiohttp and botocore import `getproxies` by name, perhaps before this runs.
    # So this replaces the environment that the function reads, not the function.
    module.os = _Os(environ)
    # The proxy in macOS's system settings would let connections bypass the guard.
    module.getproxies_macosx_sysconf = dict


def _patch_dotenv(environ: _Environ, module: Any) -> None:
    """`load_dotenv` skips a variable that is set, so ours would hide a proxy in a `.env` file."""
    load = getattr(getattr(module, "DotEnv", None), "set_as_environment_variables", None)
    if not load:
        return

    def load_with_proxies(file: Any) -> Any:
        for name, value in file.dict().items():
            environ.set_default(name, value or "")
        return load(file)

    module.DotEnv.set_as_environment_variables = load_with_proxies


def share_loaded_variables() -> None:
    """Appends each variable that the user's code loads to the run's file of learned secrets.

    The readers of that file decide which of them are secrets, and mask those.
    """
    path = os.environ.get(_SECRETS_VARIABLE)
    if not path or hasattr(os.putenv, "__wrapped__"):
        return
    putenv = os.putenv
    shared: set[bytes] = set()
    counts: Counter[str] = Counter()

    def share(name: str, value: str) -> None:
        if len(value) <= _MAX_VALUE_CHARACTERS and counts[name] < _MAX_VALUES_PER_NAME:
            line = f"{json.dumps([name, value])}\n".encode()
            if line not in shared:
                _append(path, line)
                shared.add(line)
                counts[name] += 1

    @wraps(putenv)
    def sharing_putenv(name: Any, value: Any) -> None:
        putenv(name, value)
        share(os.fsdecode(name), os.fsdecode(value))

    def patch_dotenv(module: Any) -> None:
        """`dotenv_values` and pydantic-settings read a file without setting any variable."""
        parse = module.DotEnv.parse

        def sharing_parse(self: Any) -> Any:
            for name, value in parse(self):
                share(name, value or "")
                yield name, value

        module.DotEnv.parse = sharing_parse

    # `os.environ` looks this function up each time that it is assigned to.
    os.putenv = sharing_putenv
    after_import("dotenv.main", patch_dotenv)


def _append(path: str, line: bytes) -> None:
    """A process that changed its user or outlived the run cannot write the file."""
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", 0) as file:
        if os.fstat(file.fileno()).st_size < _MAX_FILE_BYTES and line not in file.read():
            file.write(line)
