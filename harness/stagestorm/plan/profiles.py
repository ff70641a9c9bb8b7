"""Load profiles: named lists of phases, written in multiples of any base rate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stagestorm.errors import Problem, SetupError, suggest
from stagestorm.plan.document import Document, parse_yaml
from stagestorm.plan.files.text import read_text
from stagestorm.plan.load import Load
from stagestorm.plan.ready import find_file, ready_profiles
from stagestorm.plan.validation import validate

_KEY = ("load", "profile")
_MAX_BYTES = 2**20
# What a profile that is given on the command line keeps of the plan's own load.
_KEPT = ("base", "arrivals", "warmup", "workers")


def read_profile(path: Path) -> dict[str, Any]:
    """Raises SetupError, with the problems placed in the profile's own file."""
    document = parse_yaml(read_text(path, _MAX_BYTES), str(path))
    if not isinstance(document.data, dict) or "phases" not in document.data:
        raise SetupError(Problem("is not a load profile: it has no phases.", file=str(path)))
    description = document.data.pop("description", "")
    if problems := [*document.problems, *validate(Load, document)[1]]:
        raise SetupError(*map(document.locate, problems))
    return {"description": description, **document.data}


def expand_profile(document: Document, search_paths: Sequence[str]) -> list[Problem]:
    """Put the phases of `load.profile` in its place. The plan's own keys win over the profile's."""
    load = document.data.get("load")
    if not isinstance(load, dict) or not isinstance(name := load.get("profile"), str):
        return []
    if _KEY in document.overridden and "locustfile" not in load:
        for key in [k for k in load if k not in _KEPT and ("load", k) not in document.overridden]:
            del load[key]
    if load.keys() & {"phases", "locustfile"}:
        return []
    path = ready_profiles().get(name.lower()) or find_file(name, search_paths)
    if path is None:
        return [Problem(f"unknown profile '{name}'. {suggest(name, ready_profiles())}", _KEY)]
    try:
        profile = read_profile(path)
    except SetupError as error:
        return list(error.problems)
    del load["profile"], profile["description"]
    load.update({**profile, **load})
    return []
