"""What `init` finds out about a target, and how it has a process of its own find it out."""

import json
import sys
from collections.abc import Collection
from typing import Literal

import msgspec

from stagestorm.errors import SetupError
from stagestorm.outbound.guard import guarding
from stagestorm.processes.call import NoAnswer, errand
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.outbound import Contact, listed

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
    calls: list[Contact] = []
    """To other machines, as it was imported or built."""
    trouble: str | None = None
    """Why it did not build, though it may with its dependencies up."""

    @property
    def missing(self) -> list[str]:
        return [a.name for a in self.arguments if a.required and a.value is None]


async def survey(
    reference: str, search_paths: list[str], allowed_hosts: Collection[str] = ()
) -> Survey:
    """A call to another machine is refused, and the import goes on if it can. Raises SetupError."""
    asked = ("stagestorm.cli.surveyor", reference, json.dumps([search_paths, sys.path]))
    with Supervisor() as supervisor:
        async with guarding(supervisor, allowed_hosts) as guard:
            env = await guard.open()
            try:
                found: Survey | str = await errand(
                    supervisor, "survey", *asked, answer=Survey | str, timeout_s=_TIMEOUT_S, env=env
                )
            except NoAnswer as error:
                found = f"the process that imported it {error}"
            await guard.look()
    calls = [contact for contact in guard.contacts.noteworthy if contact.stops_the_run]
    if isinstance(found, str):
        hint = f"Its calls to {listed(calls)} need --allow-host."
        raise SetupError(f"{reference}: {found}", *([hint] if calls else []))
    found.calls = calls
    return found
