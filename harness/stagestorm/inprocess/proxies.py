"""Hides the run's proxy variables from Python's clients, which are guarded at their sockets.

The variables would only slow them: httpx builds one more TLS context for each, in every client.
Where the user has a proxy of their own they do see ours, which knows the host by name and can
refuse it. `os.environ` stays whole, for child processes and C libraries.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from .imports import after_import
from .policy import Policy

VARIABLE = "STAGESTORM_PROXY_VARIABLES"
"""For each variable that the run set: its value, and the one that Python's clients see instead."""


def install(policy: Policy) -> None:
    environ = _Environ(json.loads(os.environ.get(VARIABLE, "{}")))
    after_import("urllib.request", partial(_patch_urllib, environ))
    after_import("dotenv.main", partial(_patch_dotenv, environ))


class _Environ(Mapping[str, str]):
    """The proxy variables as the app would have them, with our proxy in front of any other."""

    def __init__(self, swaps: dict[str, list[str]]) -> None:
        self._swaps = swaps
        self._defaults: dict[str, str] = {}

    def set_default(self, name: str, value: str) -> None:
        """For a variable that the app would have set, if ours had not been there."""
        if name in self._swaps and not self._swaps[name][1]:
            self._defaults.setdefault(name, value)

    def __getitem__(self, name: str) -> str:
        value = os.environ[name]
        if name not in self._swaps:
            return value
        ours, instead = self._swaps[name]
        if (apps := self._set_by_app(name)) is not None:
            return _by_way_of(ours, apps)
        # Lower case wins, so ours must not cover an upper-case one of the app's.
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


def _by_way_of(ours: str, value: str) -> str:
    """A proxy that the app chose rides in our password, and the forward proxy goes on to it."""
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
    # requests, httpx, aiohttp and botocore each import `getproxies` by name, perhaps before this
    # runs. So it is not the function that is replaced, but the environment that it reads.
    module.os = _Os(environ)
    # The proxy in macOS's own settings would take connections past the guard.
    module.getproxies_macosx_sysconf = dict


def _patch_dotenv(environ: _Environ, module: Any) -> None:
    """`load_dotenv` skips a variable that is set, so ours would cover a proxy in a `.env` file."""
    load = getattr(getattr(module, "DotEnv", None), "set_as_environment_variables", None)
    if not load:
        return

    def load_with_proxies(file: Any) -> Any:
        for name, value in file.dict().items():
            environ.set_default(name, value or "")
        return load(file)

    module.DotEnv.set_as_environment_variables = load_with_proxies
