"""A plan that has been read, valid or not, with its source: for placing problems and for saving.

A plan is saved and quoted with its variables unfilled and its other secrets masked.
"""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stagestorm.errors import KeyPath, Problem, key_text
from stagestorm.masking import Secrets
from stagestorm.masking.finding import in_value
from stagestorm.masking.names import is_secret, looks_random
from stagestorm.plan.case_source import CaseSource
from stagestorm.plan.document import Document, dump_yaml
from stagestorm.plan.model import Plan
from stagestorm.plan.resolve import VARIABLE, has_variable, unfilled

_SECTIONS_FOR_THE_TARGET = ("target", "services", "dependencies", "cases", "load", "faults")
# The name of a fine-tuned model looks like a credential, but routing is judged by such names.
_NAMES = ("model", "route")
# A case's metadata may hold real keys, but masking takes time in proportion to their number.
_MAX_CASES_SEARCHED = 1000

# A case may well be about a `password` or a `token`, and its value is then no secret.
NOT_SETTINGS = ("cases", "expect", "description", "metrics")

_MAX_NAME = 10_000

# While a text is masked, `${0}` stands for its first variable, so a shell's `${1}` is set aside.
_VARIABLE_OR_LOOKALIKE = re.compile(rf"{VARIABLE.pattern}|\$\{{\d+\}}")


def search_paths_of(folder: Path, working: Path | None = None) -> list[str]:
    """Where a plan's modules and files are looked for."""
    return list(dict.fromkeys([str(folder), str(working or Path.cwd())]))


def _holds_a_name(key: KeyPath) -> bool:
    """Only its own key counts, or a check's path: a service named `model` may hold a secret."""
    names = [part for part in key if isinstance(part, str)]
    return any(name.endswith(_NAMES) for name in names[-2 if key[0] == "cases" else -1 :])


@dataclass(frozen=True)
class Draft:
    plan: Plan
    """It lacks the values that are invalid."""
    document: Document
    folder: Path
    cases: CaseSource | None = None
    allowed_hosts: Collection[str] = ()
    working: Path = field(default_factory=Path.cwd)
    """The folder that the target runs in."""

    @property
    def search_paths(self) -> list[str]:
        return search_paths_of(self.folder, self.working)

    @cached_property
    def secrets(self) -> Secrets:
        return self.secrets_with(os.environ, self.search_paths)

    def secrets_with(self, environment: Mapping[str, str], folders: Iterable[str] = ()) -> Secrets:
        settings = {k: v for k, v in self.document.data.items() if k not in NOT_SETTINGS}
        cases = self.cases.raw if self.cases and isinstance(self.cases.raw, list) else []
        settings["cases"] = [
            [case.get("metadata"), case.get("extensions")]
            for case in cases[:_MAX_CASES_SEARCHED]
            if isinstance(case, dict)
        ]
        secrets = Secrets.find(settings, environment, folders)
        for name, value in self._variables():
            secrets.add(in_value(name, value, by_looks=True))
        if target := self.plan.if_valid("target"):
            names = target.kind.if_valid("variables") or ()
            secrets.add(environment.get(name, "").strip() for name in names)
        return secrets

    def _variables(self) -> set[tuple[str, str]]:
        """The names, values and defaults of the variables that may give the target a credential."""
        return {
            (found["name"], value)
            for key, (written, _) in self.document.filled.items()
            if key[0] in _SECTIONS_FOR_THE_TARGET and not _holds_a_name(key)
            for found in VARIABLE.finditer(written)
            for value in (os.environ.get(found["name"]), found["default"])
            if value and not found["escape"]
        }

    def save(self, path: Path) -> None:
        data = masked(unfilled(self.document), (), self.secrets)
        path.write_text(dump_yaml(data), encoding="utf-8")

    @property
    def fingerprints(self) -> dict[str, str]:
        """One for each value that is saved as a `${VAR}`. Secrets are masked first."""
        document, secrets = self.document, self.secrets
        return {
            key_text(tuple(masked_name(name, secrets) for name in key)): fingerprint(
                _masked_literal(document.at(key), key, secrets), key
            )
            for key in _keys_with_variables(unfilled(document) if document.filled else None, ())
        }

    def locate(self, problem: Problem) -> Problem:
        in_a_case = problem.key[:1] == ("cases",) and len(problem.key) > 1
        if in_a_case and self.cases and not self.cases.generator:
            return self.cases.document.locate(problem)
        return self.document.locate(problem)

    def explain(self, problems: Iterable[Problem]) -> list[Problem]:
        """Gives problems their file and line, masks them, sorts them and drops repeats."""
        placed = (self.locate(p) if p.key else p for p in problems)
        shown = (replace(p, message=self.secrets.mask(p.message)) for p in placed)
        return sorted(
            dict.fromkeys(shown), key=lambda p: (p.file != self.document.file, p.line or 0)
        )


def masked(value: Any, key: KeyPath, secrets: Secrets) -> Any:
    """Masks the data at `key`. A `${VAR}` is kept: it reveals nothing, and the plan still runs."""
    if isinstance(value, dict):
        return {
            masked_name(name, secrets): masked(item, (*key, name), secrets)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [masked(item, (*key, index), secrets) for index, item in enumerate(value)]
    if has_variable(value):
        text = _masked_template(value, key, secrets)
        return value if text == value else type(value)(text)
    return _masked_literal(value, key, secrets)


def fingerprint(value: Any, key: KeyPath) -> str:
    """Tells that two values differ. It has only 16 bits, so that it cannot identify a value."""
    return hashlib.sha256(json.dumps([key, value]).encode()).hexdigest()[:4]


def _keys_with_variables(value: Any, key: KeyPath) -> Iterator[KeyPath]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _keys_with_variables(item, (*key, name))
    elif has_variable(value):
        yield key


def masked_name(name: Any, secrets: Secrets) -> Any:
    """A mapping's key may be a secret too, as in a table of tenants by their API keys."""
    return secrets.name(name, _MAX_NAME) if isinstance(name, str) else name


def _masked_literal(value: Any, key: KeyPath, secrets: Secrets) -> Any:
    return secrets.mask_setting(key[-1], value, by_name=key[0] not in NOT_SETTINGS)


def _masked_template(text: str, key: KeyPath, secrets: Secrets) -> str:
    """The text around the variables is masked, and a default that is a secret is left out."""
    with_defaults = VARIABLE.sub(lambda found: found["default"] or "-", text)
    shown = str(_masked_literal(with_defaults, key, secrets))
    variables: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        default = found["default"] or ""
        is_safe = default in shown and secrets.mask(default) == default
        variables.append(found[0] if is_safe else f"${found['escape']}{{{found['name']}}}")
        return f"${{{len(variables) - 1}}}"

    rest = _VARIABLE_OR_LOOKALIKE.sub(set_aside, text)
    if key[0] not in NOT_SETTINGS and is_secret(str(key[-1]), with_defaults):
        rest = Secrets(filter(looks_random, re.split(r"\$\{\d+\}|[\s;,]", rest))).mask(rest)
    parts = re.split(r"\$\{(\d+)\}", secrets.mask(rest))
    return "".join(variables[int(part)] if n % 2 else part for n, part in enumerate(parts))
