"""Hides the run's proxy variables from Python's clients, which are guarded at their sockets.

The variables would only slow them: httpx builds one more TLS context for each, in every client.
Where the user has a proxy of their own they do see ours, which knows the host by name and can
refuse it. `os.environ` stays whole, for child processes and C libraries.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from .imports import after_import
from .policy import Policy

VARIABLE = "STAGESTORM_PROXY_VARIABLES"
"""For each variable that the run set: its value, and the one that Python's clients see instead."""


def install(policy: Policy) -> None:
    after_import("urllib.request", _patch)


def _patch(module: Any) -> None:
    # requests, httpx, aiohttp and botocore each import `getproxies` by name, perhaps before this
    # runs. So it is not the function that is replaced, but the environment that it reads.
    module.os = _Os()
    # The proxy in macOS's own settings would take connections past the guard.
    module.getproxies_macosx_sysconf = dict


class _Environ(Mapping[str, str]):
    """A variable that the user's code has changed is shown as it is."""

    def __init__(self) -> None:
        self._swaps: dict[str, list[str]] = json.loads(os.environ.get(VARIABLE, "{}"))

    def __getitem__(self, name: str) -> str:
        value = os.environ[name]
        ours, instead = self._swaps.get(name, (None, ""))
        if value != ours:
            return value
        # Lower case wins, so ours must not cover an upper-case one that the user's code has set.
        if not instead or (name.islower() and self._was_changed(name.upper())):
            raise KeyError(name)
        return instead

    def _was_changed(self, name: str) -> bool:
        return name in self._swaps and os.environ.get(name) != self._swaps[name][0]

    def __iter__(self) -> Iterator[str]:
        return (name for name in os.environ if name[-6:].lower() == "_proxy" and name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Os:
    def __init__(self) -> None:
        self.environ = _Environ()

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)
