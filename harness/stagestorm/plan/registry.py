"""Finds the class for a name in a plan, among the built-in ones and installed packages' own.

A class is imported only when it is asked for. So `plan` imports no target or fault, and a broken
package stops only the plans that use it.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pkgutil import resolve_name
from typing import Generic, TypeVar

T = TypeVar("T")


class BadEntryPoint(ValueError):
    """A ValueError, so that a model's validator reports it as a problem of the plan."""


@dataclass(frozen=True)
class Registry(Generic[T]):
    group: str
    """The entry point group, such as `stagestorm.targets`."""
    base: type[T]
    built_in: Mapping[str, str]
    """`module:Class` by name."""

    def names(self) -> list[str]:
        """The built-in ones come first. Nothing is imported."""
        return list(dict.fromkeys([*self.built_in, *sorted(self._installed().names)]))

    def load(self, name: str) -> type[T]:
        """`name` is one of `names()`. Raises BadEntryPoint."""
        points = list(self._installed().select(name=name))
        owners = ["Stagestorm"] * (name in self.built_in) + sorted(map(_package, points))
        if len(owners) > 1:
            raise BadEntryPoint(
                f"'{name}' is defined by {' and by '.join(owners)}. Uninstall one package, or "
                f"rename its entry point in {self.group}."
            )
        if not points:
            built_in: type[T] = resolve_name(self.built_in[name])
            return built_in
        where = f"the entry point '{name} = {points[0].value}' of {owners[0]}"
        try:
            found = points[0].load()
        except (Exception, SystemExit) as error:
            raise BadEntryPoint(f"{where} does not load: {type(error).__name__}: {error}") from None
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise BadEntryPoint(f"{where} must name a subclass of {self.base.__name__}.")
        return found

    def _installed(self) -> EntryPoints:
        return _entry_points(self.group, tuple(sys.path))


@cache
def _entry_points(group: str, path: tuple[str, ...]) -> EntryPoints:
    """A search reads every package's metadata, so it is repeated only if `sys.path` changes."""
    return entry_points(group=group)


def _package(point: EntryPoint) -> str:
    return f"the package {point.dist.name if point.dist else point.module}"
