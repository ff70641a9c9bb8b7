"""A plan's resolved data, valid or not, and where it came from."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from stagestorm.errors import KeyPath, Problem
from stagestorm.masking import Secrets
from stagestorm.masking.finding import in_value
from stagestorm.plan.case_source import CaseSource
from stagestorm.plan.document import Document, dump_yaml
from stagestorm.plan.model import Plan
from stagestorm.plan.resolve import VARIABLE, unfilled
from stagestorm.plan.saving import NOT_SETTINGS, fingerprints, masked

_HANDED_ON = ("target", "services", "dependencies", "cases", "load", "faults")
# A fine-tuned model's name looks like a credential, and routing is judged by its names.
_NAMES = ("model", "route")
# Its metadata may hold real keys, but masking takes time in proportion to their number.
_MAX_CASES_SEARCHED = 1000


def search_paths_of(folder: Path, working: Path | None = None) -> list[str]:
    """Where a plan's modules and files are looked for."""
    return list(dict.fromkeys([str(folder), str(working or Path.cwd())]))


def _holds_a_name(key: KeyPath) -> bool:
    """Its own key says so, or a check's path does. That it is of a service `model` says nothing."""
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
        """The names and values, defaults too, of those that could hand the target a credential."""
        return {
            (found["name"], value)
            for key, (written, _) in self.document.filled.items()
            if key[0] in _HANDED_ON and not _holds_a_name(key)
            for found in VARIABLE.finditer(written)
            for value in (os.environ.get(found["name"]), found["default"])
            if value and not found["escape"]
        }

    def save(self, path: Path) -> None:
        data = masked(unfilled(self.document), (), self.secrets)
        path.write_text(dump_yaml(data), encoding="utf-8")

    @property
    def fingerprints(self) -> dict[str, str]:
        return fingerprints(self.document, self.secrets)

    def locate(self, problem: Problem) -> Problem:
        in_a_case = problem.key[:1] == ("cases",) and len(problem.key) > 1
        if in_a_case and self.cases and not self.cases.generator:
            return self.cases.document.locate(problem)
        return self.document.locate(problem)

    def explain(self, problems: Iterable[Problem]) -> list[Problem]:
        """Problems as they are shown: placed, masked, in each file's order, and each only once."""
        placed = (self.locate(p) if p.key else p for p in problems)
        masked = (replace(p, message=self.secrets.mask(p.message)) for p in placed)
        return sorted(
            dict.fromkeys(masked), key=lambda p: (p.file != self.document.file, p.line or 0)
        )
