"""Finds the Python function that a fault's `call` names."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from stagestorm.targets.references import BadCode, resolve

_FAULTS_WAIT_WITH = ("asyncio", "concurrent", "threading")


class Callee(NamedTuple):
    function: FunctionType
    is_meant: Callable[[Any], bool]
    """Given a call's first argument. A method's code is shared with other objects and classes."""


def find_callee(reference: str, search_paths: Sequence[str]) -> Callee:
    """Raises BadCode."""
    named = resolve(reference, search_paths)
    if isinstance(named, type):
        raise BadCode(f"{reference} is a class. Name one of its methods.")
    if callable(named) and _innermost(named) is None and _innermost(type(named).__call__):
        named = named.__call__
    if (function := _innermost(named)) is None:
        raise BadCode(
            f"{reference} is a {type(named).__name__}, not a function written in Python. "
            "Name the function of yours that uses it."
        )
    if str(function.__module__).partition(".")[0] in _FAULTS_WAIT_WITH:
        raise BadCode(f"Stagestorm itself runs on {reference}. Name a function that calls it.")
    if inspect.ismethod(named):
        bound = named.__self__
        if isinstance(bound, type):
            return Callee(
                function, lambda first: isinstance(first, type) and bound in first.__mro__
            )
        return Callee(function, lambda first: first is bound)
    holder, _, name = reference.rpartition(".")
    if ":" not in name and isinstance(kind := resolve(holder, search_paths), type):
        is_static = isinstance(inspect.getattr_static(kind, name, None), staticmethod)
        return Callee(function, lambda first: is_static or kind in type(first).__mro__)
    return Callee(function, lambda first: True)


def _innermost(named: Any) -> FunctionType | None:
    """Beneath its decorators, so that a retry or a cache among them is put to the test."""
    found, seen = None, set()
    while named is not None and id(named) not in seen:
        seen.add(id(named))
        named = named.__func__ if inspect.ismethod(named) else named
        found = named if type(named) is FunctionType else found
        named = getattr(named, "__wrapped__", None)
    return found
