"""A plan's resolved data, valid or not, and where it came from."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from stagestorm.errors import Problem
from stagestorm.masking import Secrets
from stagestorm.plan.case_source import CaseSource
from stagestorm.plan.document import Document, dump_yaml
from stagestorm.plan.resolve import escape_variables

# A case may well be about a `password` or a `token`, and its value is then no secret.
NOT_SETTINGS = ("cases", "expect", "description", "metrics")
# Its metadata may hold real keys, but masking takes time in proportion to their number.
_MOST_CASES_SEARCHED = 1000


def search_paths_of(folder: Path, working: Path | None = None) -> list[str]:
    """Where a plan's modules and files are looked for."""
    return list(dict.fromkeys([str(folder), str(working or Path.cwd())]))


@dataclass(frozen=True)
class Draft:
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
        return self.secrets_with(os.environ)

    def secrets_with(self, environment: Mapping[str, str]) -> Secrets:
        settings = {k: v for k, v in self.document.data.items() if k not in NOT_SETTINGS}
        cases = self.cases.raw if self.cases and isinstance(self.cases.raw, list) else []
        settings["cases"] = [
            [case.get("metadata"), case.get("extensions")]
            for case in cases[:_MOST_CASES_SEARCHED]
            if isinstance(case, dict)
        ]
        return Secrets.find(settings, environment)

    def save(self, path: Path) -> None:
        masked = {
            key: self.secrets.mask_data(value, by_name=key not in NOT_SETTINGS)
            for key, value in self.document.data.items()
        }
        path.write_text(dump_yaml(escape_variables(masked)), encoding="utf-8")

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
