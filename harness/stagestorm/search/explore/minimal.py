"""Writes a discovery as a plan that runs from anywhere."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from stagestorm.errors import KeyPath
from stagestorm.masking import MASK, Secrets
from stagestorm.plan.document import Document, dump_yaml
from stagestorm.plan.draft import Draft, masked, masked_name
from stagestorm.plan.resolve import VARIABLE
from stagestorm.search.trial_plan import TrialPlan

_REPLACED = ("name", "description", "folders", "load", "faults", "expect")
_LEFT_OUT = ("random_faults", "steady", "abort")


def minimal_plan(
    written: Document, draft: Draft, trial: TrialPlan, suffix: str, description: str
) -> tuple[str, list[str]]:
    """Returns its text, and the variables that must be set in place of literal secrets."""
    kept = {k: v for k, v in written.data.items() if k not in (*_REPLACED, *_LEFT_OUT)}
    data = copy.deepcopy({**kept, "load": trial.load})
    if trial.timeout:
        data.setdefault("target", {})["timeout"] = trial.timeout
    replacer = _SecretReplacer(draft.secrets, written.quoted)
    plan = {
        "name": f"{written.data['name']}-{suffix}",
        "description": draft.secrets.mask(description).replace("${", "$${"),
        "folders": {"plan": str(draft.folder), "working": str(draft.working)},
        **{key: replacer.replaced(value, (key,)) for key, value in data.items()},
        **({"faults": list(map(_on_one_line, trial.faults))} if trial.faults else {}),
        **({"expect": trial.expect} if trial.expect else {}),
    }
    if "phases" in trial.load:
        plan["load"]["phases"] = list(map(_on_one_line, trial.load["phases"]))
    head = "".join(
        f"# Set {variable} to the value of {key}.\n" for variable, key in replacer.needed
    )
    head += "".join(
        f"# In {part}, write the secret back in place of {name!r}.\n"
        for name, part in replacer.masked_keys
    )
    return head + dump_yaml(plan), [variable for variable, _ in replacer.needed]


@dataclass
class _SecretReplacer:
    """Keeps `${VAR}` as it was written, and puts a variable in place of each literal secret."""

    secrets: Secrets
    quoted: set[KeyPath]
    needed: list[tuple[str, str]] = field(default_factory=list)
    """Each variable that the user must set, and the key that it is for."""
    masked_keys: list[tuple[str, str | int]] = field(default_factory=list)
    """Each stand-in for a secret that was a mapping's key, and its section."""

    def replaced(self, value: Any, key: KeyPath) -> Any:
        if isinstance(value, dict):
            return {
                self._name(name, key): self.replaced(item, (*key, name))
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.replaced(item, (*key, index)) for index, item in enumerate(value)]
        shown = masked(value, key, self.secrets)
        if shown != value and MASK in str(shown):
            variable = f"${{{self._variable(str(value), key)}}}"
            return DoubleQuotedScalarString(variable) if isinstance(value, str) else variable
        if shown != value:
            # A default that was a secret has been left out.
            names = (found["name"] for found in VARIABLE.finditer(shown) if found[0] not in value)
            self.needed += ((n, ".".join(map(str, key))) for n in names if n not in os.environ)
        # Whether a variable was in quotes decides whether it can become a number.
        is_quoted = isinstance(value, str) and "${" in value and key in self.quoted
        return DoubleQuotedScalarString(shown) if is_quoted else shown

    def _name(self, name: Any, key: KeyPath) -> Any:
        """A mapping's key cannot be a variable."""
        if (shown := masked_name(name, self.secrets)) == name:
            return name
        self.masked_keys.append((f"{shown} {len(self.masked_keys) + 1}", key[0]))
        return self.masked_keys[-1][0]

    def _variable(self, value: str, key: KeyPath) -> str:
        if own := next((name for name, text in os.environ.items() if text == value), None):
            return own
        self.needed.append((f"STAGESTORM_SECRET_{len(self.needed) + 1}", ".".join(map(str, key))))
        return self.needed[-1][0]


def _on_one_line(data: Mapping[str, Any]) -> CommentedMap:
    line = CommentedMap(data)
    line.fa.set_flow_style()
    return line
