"""All the code that a plan names, imported together so that every failure is reported at once."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stagestorm.errors import KeyPath, Problem
from stagestorm.faults.stage.calls import find_callee
from stagestorm.targets.calling import check_named, mismatch, named_factories, takes
from stagestorm.targets.references import ASSERTS_ARE_OFF, BadCode, resolve

Code = dict[KeyPath, Any]
"""What each reference names, by its key in the plan."""

# The arguments that each hook is called with, by its section.
_HOOKS = {"check": ("input", "output"), "before_run": (), "metrics": ("rows",)}


def references(plan: Mapping[str, Any]) -> Iterator[tuple[KeyPath, str]]:
    """From a plan's raw data, which need not be valid."""
    found: dict[KeyPath, Any] = {(key,): plan.get(key) for key in ("check", "before_run")}
    if isinstance(target := plan.get("target"), dict):
        keys = ("pipeline", "function", "interceptors")
        found = {("target", key): target.get(key) for key in keys} | found
    if isinstance(metrics := plan.get("metrics"), dict):
        found |= {("metrics", name): reference for name, reference in metrics.items()}
    if isinstance(faults := plan.get("faults"), list):
        for index, fault in enumerate(faults):
            if isinstance(fault, dict) and str(fault.get("type")).startswith("stage_"):
                found |= {("faults", index, key): fault.get(key) for key in ("call", "error")}
    for key, reference in found.items():
        if isinstance(reference, str) and all(reference.rpartition(":")):
            yield key, reference
    yield from ((key, named["factory"]) for key, named in _named_factories(plan).items())


def _named_factories(plan: Mapping[str, Any]) -> dict[KeyPath, dict[str, Any]]:
    target = plan.get("target")
    args = target.get("args") if isinstance(target, dict) else None
    return {(*key, "factory"): named for key, named in named_factories(args)}


class Imported(NamedTuple):
    code: Code
    problems: list[Problem]
    unsure: list[Problem]
    """Failures that may be due only to the plan's dependencies not being up."""


def import_code(
    plan: Mapping[str, Any],
    search_paths: Sequence[str],
    before_check: Callable[[str], object] = lambda reference: None,
) -> Imported:
    """The target's code comes first, and `before_check` is called once it is all imported."""
    imported, factories = Imported({}, [], []), _named_factories(plan)
    for key, reference in sorted(references(plan), key=lambda found: _judges(found[0])):
        if key == ("check",):
            before_check(reference)
        try:
            find = find_callee if (key[0], key[-1]) == ("faults", "call") else resolve
            imported.code[key] = find(reference, search_paths)
            if key in factories:
                check_named(factories[key], imported.code[key])
            elif (parameters := _HOOKS.get(str(key[0]))) is not None:
                _check_hook(reference, imported.code[key], parameters)
        except BadCode as error:
            (imported.problems if error.certain else imported.unsure).append(
                Problem(str(error), key)
            )
    return imported


def _judges(key: KeyPath) -> bool:
    return key[0] in ("check", "metrics")


def _check_hook(reference: str, hook: Any, parameters: Sequence[str]) -> None:
    if not callable(hook):
        raise BadCode(f"{reference} is a {type(hook).__name__}, not a function.")
    if "output" in parameters and sys.flags.optimize:
        raise BadCode(ASSERTS_ARE_OFF)
    extra: dict[str, Any] = {}
    if "input" in parameters and takes(hook, "metadata"):
        extra["metadata"] = {}
    if "rows" in parameters and takes(hook, "events"):
        extra["events"] = None
    if reason := mismatch(hook, *parameters, **extra):
        raise BadCode(f"{reference} is called with ({', '.join(parameters)}), but: {reason}.")
