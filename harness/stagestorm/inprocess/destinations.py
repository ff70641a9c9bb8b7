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

# These are multicast addresses, so a C library that is handed one fails to connect, and sends
# nothing.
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
        self._owners: dict[tuple[str, int], str] = {}
        """The same, for each port."""
        self._routes: dict[tuple[str, int], int | None] = {}
        self._shared: set[str] = set()
        """The names that have an address in common with another."""
        self._stand_ins: dict[str, str] = {}
        self._noted: set[tuple[str, int, str | None]] = set()

    def name_to_look_up(self, host: str, port: int) -> str:
        """Raises socket.gaierror, since even the look-up would leave the machine."""
        name = canonical(host)
        may_look_up = self._policy.allows(name) or self._is_this_machine(name)
        if (name in self._shared or not may_look_up) and (stand_in := self.stand_in(name, port)):
            return stand_in
        if may_look_up:
            return host
        raise _socket.gaierror(_socket.EAI_NONAME, self._refuse(name, port))

    def stand_in(self, host: str, port: int) -> str | None:
        """For a routed name whose own addresses cannot be had, or do not tell it from another."""
        if not (route := self._policy.route(name := canonical(host), port)):
            return None
        address = self._stand_ins.setdefault(name, str(_FIRST_STAND_IN + len(self._stand_ins)))
        self._routes[address, port] = route
        return address

    def looked_up(self, host: str, port: int, addresses: Iterable[str]) -> str | None:
        """Returns a stand-in, if that is to be given in place of these."""
        if is_address(name := canonical(host)):
            return None
        route, found = self._policy.route(name, port), list(map(canonical, addresses))
        others = {self._owners.get((address, port), name) for address in found} - {name}
        if route and others:
            self._shared.add(name)
            return self.stand_in(name, port)
        self._shared |= others
        for address in found:
            self._owners[address, port], self._routes[address, port] = name, route
            if not is_loopback(address):
                self._names[address] = name
                # Noted already, as a C library may be the one to connect. A routed one is no call.
                if self._policy.allows(name):
                    self._note(name, 0 if route else port, "allowed", address)
        return None

    def connect_to(self, address: str, port: int) -> int | None:
        """The loopback port that it is routed to, if any. Raises ConnectionRefusedError."""
        address = canonical(address)
        if route := self._routes.get((address, port)) or self._policy.route(address, port):
            return route
        name = self._names.get(address, address)
        if (name, port, address) not in self._noted:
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
        """Such a name may be looked up. The address that it resolves to is checked later."""
        hostname = canonical(_socket.gethostname())
        short = hostname.partition(".")[0]
        if name in (hostname, short) or name.endswith(".localhost") or name in self._loopback_names:
            return True
        return name.startswith(f"{short}.") and name in self._full_names

    @cached_property
    def _full_names(self) -> set[str]:
        """The names that `socket.getfqdn` chooses from. Only the hostname is looked up for it."""
        try:
            name, aliases, _ = _socket.gethostbyaddr(_socket.gethostname())
        except OSError:
            return set()
        return set(map(canonical, [name, *aliases]))

    @cached_property
    def _loopback_names(self) -> set[str]:
        names: list[str] = []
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
