"""Decides, for one process, what becomes of each look-up and each connection."""

from __future__ import annotations

import _socket
import errno
import ipaddress
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from .caller import calling_line
from .policy import DNS_PORT, Attempt, Policy, canonical, is_loopback

# A routed name resolves to one of these, with no DNS. They are multicast addresses, so a C library
# that is handed one fails to connect, and sends nothing.
_FIRST_STAND_IN = ipaddress.ip_address("239.83.0.1")


@lru_cache(maxsize=1024)
def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(canonical(host))
    except ValueError:
        return False
    return True


class Destinations:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._names: dict[str, str] = {}
        """By address, the name that it was looked up for."""
        self._stand_ins: dict[str, str] = {}
        self._noted: set[tuple[str, int, str | None]] = set()

    def name_to_look_up(self, host: str, port: int) -> str:
        """Raises socket.gaierror, since even the look-up would leave the machine."""
        if is_address(host):
            return host
        if self._policy.route(name := canonical(host), port):
            stand_in = self._stand_ins.setdefault(name, str(_FIRST_STAND_IN + len(self._stand_ins)))
            self._names[stand_in] = name
            return stand_in
        if self._policy.allows(name) or self._is_this_machine(name):
            return host
        raise _socket.gaierror(_socket.EAI_NONAME, self._refuse(name, port))

    def looked_up(self, host: str, port: int, addresses: Iterable[str]) -> None:
        """It is noted already, as a C library may be the one to connect."""
        if is_address(host):
            return
        for address in map(canonical, addresses):
            if not is_loopback(address):
                self._names[address] = name = canonical(host)
                if self._policy.allows(name):
                    self._note(name, port, "allowed", address)

    def connect_to(self, address: str, port: int) -> int | None:
        """The loopback port that it is routed to, if any. Raises ConnectionRefusedError."""
        if (address, port, address) in self._noted:
            return None
        name = self._names.get(address := canonical(address), address)
        if route := self._policy.route(name, port) or self._policy.route(address, port):
            return route
        if not self.allows(address):
            raise ConnectionRefusedError(errno.ECONNREFUSED, self._refuse(name, port))
        self._note(self._names.get(address, address), port, "allowed", address)
        return None

    def send_to(self, address: str, port: int) -> None:
        """Of a datagram. Raises ConnectionRefusedError."""
        if port != DNS_PORT and not self.allows(address):
            name = self._names.get(canonical(address), address)
            raise ConnectionRefusedError(errno.ECONNREFUSED, self._refuse(name, port))

    def allows(self, address: str) -> bool:
        def is_known() -> bool:
            name = self._names.get(canonical(address), address)
            return self._policy.allows(address) or self._policy.allows(name)

        if is_known():
            return True
        # The client may have had it from a resolver of its own, as aiohttp does from aiodns.
        for name in self._policy.names:
            with suppress(OSError):
                found = _socket.getaddrinfo(name, None)
                self._names.update((canonical(str(each[4][0])), name) for each in found)
        return is_known()

    def _is_this_machine(self, name: str) -> bool:
        """If so, the address that it resolves to decides."""
        return name.endswith(".localhost") or name in self._own_names

    @cached_property
    def _own_names(self) -> set[str]:
        names = [_socket.gethostname()]
        with suppress(OSError), open("/etc/hosts", errors="replace") as hosts:  # noqa: PTH123
            rows = (line.partition("#")[0].split() for line in hosts)
            names += (name for row in rows if row and is_loopback(row[0]) for name in row[1:])
        return set(map(canonical, names))

    def _refuse(self, host: str, port: int) -> str:
        self._note(host, port, "refused", None)
        return f"Stagestorm refused a call to {host}, which --allow-host does not name"

    def _note(self, host: str, port: int, fate: Any, address: str | None) -> None:
        if (host, port, address) not in self._noted:
            self._noted.add((host, port, address))
            program = os.path.basename(sys.executable or "python")  # noqa: PTH119
            self._policy.note(Attempt(host, port, fate, address, calling_line(host), program))
