"""What `init` finds out about a target, and how it has a process of its own find it out."""

import json
import sys
from typing import Literal

import msgspec

from stagestorm.errors import SetupError
from stagestorm.services.errand import NoAnswer, errand
from stagestorm.services.supervisor import Supervisor

_TIMEOUT_S = 120.0


class Argument(msgspec.Struct):
    name: str
    required: bool
    value: str | None = None
    """As YAML: its default, or for a required one, a named factory that will do."""
    needs_object: bool = False


class Survey(msgspec.Struct):
    kind: Literal["pipeline", "function", "http"]
    stages: dict[str, str] = {}
    """The kind of each, where it is known."""
    arguments: list[Argument] = []
    variables: dict[str, str | None] = {}
    """Environment variables that seem to hold an address, and their defaults."""
    uses_openai: bool = False
    trouble: str | None = None
    """Why it did not build, though it may with its dependencies up."""

    @property
    def missing(self) -> list[str]:
        return [a.name for a in self.arguments if a.required and a.value is None]


async def survey(reference: str, search_paths: list[str]) -> Survey:
    """Raises SetupError."""
    with Supervisor() as supervisor:
        asked = ("stagestorm.cli.surveyor", reference, json.dumps([search_paths, sys.path]))
        try:
            found: Survey | str = await errand(
                supervisor, "survey", *asked, answer=Survey | str, timeout_s=_TIMEOUT_S
            )
        except NoAnswer as error:
            found = f"the process that imported it {error}"
    if isinstance(found, str):
        raise SetupError(f"{reference}: {found}")
    return found
