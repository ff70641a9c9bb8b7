"""Where a run's processes may connect, and the journal in which they note where they tried to."""

from __future__ import annotations

import ipaddress
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal, NamedTuple

DNS_PORT = 53

VARIABLE = "STAGESTORM_OUTBOUND"
"""It holds the policy, for every process of the user's to inherit."""


_STARTUP = os.path.join(os.path.dirname(__file__), "startup")  # noqa: PTH118, PTH120


def guarded_python_path(environment: Mapping[str, str]) -> str:
    """A PYTHONPATH with which Python guards itself as it starts."""
    own = environment.get("PYTHONPATH", "").removeprefix(_STARTUP).removeprefix(os.pathsep)
    return os.pathsep.join(filter(None, [_STARTUP, own]))


@lru_cache(maxsize=1024)
def canonical(host: str) -> str:
    """One spelling for each name and address."""
    host = host.strip("[]").partition("%")[0].rstrip(".").lower()
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host
    return str(getattr(address, "ipv4_mapped", None) or address)


@lru_cache(maxsize=1024)
def is_loopback(host: str) -> bool:
    """Decided on the spelling alone, since even a DNS look-up would leave the machine."""
    host = canonical(host)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def matches(host: str, patterns: Iterable[str]) -> bool:
    """In a pattern, `*` stands for any text."""
    return any(fnmatchcase(canonical(host), canonical(pattern)) for pattern in patterns)


def endpoint(host: str, port: int) -> str:
    host = canonical(host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Attempt(NamedTuple):
    """A connection that one of the run's processes made, or tried to make."""

    host: str
    """As the client named it, if that is known, and otherwise its address."""
    port: int
    fate: Literal["refused", "allowed", "escaped", "blocked"]
    """One that escaped was not allowed, but was seen only once it had been made.
    One that was blocked was allowed, but the user's own proxy did not pass it on."""
    address: str | None = None
    """What `host` resolved to."""
    where: str | None = None
    """The file and line of the user's code, as `/app/agent.py:12`."""
    program: str | None = None
    why: str | None = None
    """Of one that was blocked."""


class Policy(NamedTuple):
    allowed: list[str]
    """The patterns that `--allow-host` gave."""
    routes: dict[str, int]
    """By `endpoint`, the loopback port of the dependency's proxy that its connections go to."""
    journal: str
    """The file that takes each `Attempt` as a line of JSON."""
    authority: str | None = None
    """The file with the certificate of the run's authority, if a route has TLS."""

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> Policy:
        return cls(**json.loads(text))

    @property
    def names(self) -> list[str]:
        """The allowed hosts that can be looked up."""
        return [canonical(host) for host in self.allowed if "*" not in host]

    def allows(self, host: str) -> bool:
        return is_loopback(host) or matches(host, self.allowed)

    def route(self, host: str, port: int) -> int | None:
        return self.routes.get(endpoint(host, port))

    def note(self, attempt: Attempt) -> None:
        """Call it before the client is answered, so that whoever hears of that finds the note.

        A process that has become another user, or has outlived the run, cannot write there.
        """
        with suppress(OSError):
            journal = os.open(self.journal, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(journal, f"{json.dumps(attempt)}\n".encode())
            finally:
                os.close(journal)
