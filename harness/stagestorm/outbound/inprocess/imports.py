"""Patches a module after the user's code imports it.

Importing it earlier would slow every process, and gevent must patch `ssl` before it is imported.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

Patch = Callable[[Any], None]

_waiting: dict[str, list[Patch]] = {}


def after_import(name: str, patch: Patch) -> None:
    """Calls `patch` with the module once it is imported, or at once if it already is."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _waiting.setdefault(name, []).append(patch)


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # The name is removed during the search below, so that the other finders handle it.
        if (patches := _waiting.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _waiting[name] = patches
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, patches)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, patches: list[Patch]) -> None:
        self._loader = loader
        self._patches = patches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in self._patches:
            patch(module)


_FINDER = _Finder()
