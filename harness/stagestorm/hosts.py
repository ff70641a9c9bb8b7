"""Compares host names and addresses by their spelling, with no DNS look-up.

`outbound.inprocess` loads this module in the user's Python, so the same limits apply to it.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

LOOPBACK = "127.0.0.1"
LOCALHOST_SPELLINGS = ("localhost", LOOPBACK)
"""The two ways in which plans and clients write this machine."""


@lru_cache(maxsize=1024)
def canonical(host: str) -> str:
    """Normalises a name or an address, so that equal hosts compare equal."""
    host = host.strip("[]").partition("%")[0].rstrip(".").lower()
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host
    return str(getattr(address, "ipv4_mapped", None) or address)


@lru_cache(maxsize=1024)
def is_loopback(host: str) -> bool:
    """Decides from the text alone, because even a DNS look-up would leave the machine."""
    host = canonical(host)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


@lru_cache(maxsize=1024)
def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(canonical(host))
    except ValueError:
        return False
    return True


def matches(host: str, patterns: Iterable[str]) -> bool:
    """In a pattern, `*` stands for any text."""
    return any(fnmatchcase(canonical(host), canonical(pattern)) for pattern in patterns)


def endpoint(host: str, port: int) -> str:
    host = canonical(host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
