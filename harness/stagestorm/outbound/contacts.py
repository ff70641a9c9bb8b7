"""The servers that the user's code has called in a run, and which of those calls stop it."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from stagestorm.inprocess.policy import canonical
from stagestorm.record.outbound import Contact
from stagestorm.record.problems import CallBlocked, CalledOut, OutboundStop

Server = tuple[str, int]

_SPELLINGS_OF_LOCALHOST = ("127.0.0.1", "::1", "0.0.0.0")


def server_of(host: str, port: int) -> Server:
    host = canonical(host)
    return "localhost" if host in _SPELLINGS_OF_LOCALHOST else host, port


class Contacts:
    def __init__(self) -> None:
        self.offended = asyncio.Event()
        self.on_new: Callable[[Contact], None] = lambda _: None
        self.declared: set[Server] = set()
        self._by_server: dict[Server, Contact] = {}

    def add(self, contact: Contact) -> None:
        """The first call to a server stands for the rest, unless a later one is worse."""
        known = self._by_server.get(server := server_of(contact.host, contact.port))
        if known and _rank(contact) <= _rank(known):
            return
        if contact.host == "0.0.0.0":
            contact = replace(contact, host="127.0.0.1")
        self._by_server[server] = contact
        self.on_new(contact)
        if contact.stops_the_run:
            self.offended.set()

    @property
    def noteworthy(self) -> list[Contact]:
        return [
            contact
            for server, contact in self._by_server.items()
            if contact.fate != "allowed" or server not in self.declared
        ]

    @property
    def offences(self) -> list[OutboundStop]:
        return [_offence(contact) for contact in self._by_server.values() if contact.stops_the_run]

    @property
    def first_offence(self) -> OutboundStop | None:
        return next(iter(self.offences), None)


def _rank(contact: Contact) -> tuple[bool, bool]:
    return contact.stops_the_run, contact.fate != "allowed"


def _offence(contact: Contact) -> OutboundStop:
    host, port, node = contact.host, contact.port, contact.node
    if contact.fate == "blocked":
        return CallBlocked(host, port, contact.why or "", node=node)
    return CalledOut(host, port, contact.fate == "escaped", contact.caller, node=node)
