"""Where a dependency is, and whether a run may go there."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from stagestorm.hosts import is_loopback, matches

_DEFAULT_PORTS = {
    "http": 80,
    "ws": 80,
    "https": 443,
    "wss": 443,
    "amqp": 5672,
    "amqps": 5671,
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "mariadb": 3306,
    "mongodb": 27017,
    "redis": 6379,
    "rediss": 6379,
    "valkey": 6379,
    "nats": 4222,
    "bolt": 7687,
    "neo4j": 7687,
}
NOT_HTTP_PORTS = frozenset(_DEFAULT_PORTS.values()) - {80, 443}
"""The usual ports of databases and queues."""
_SHAPE = re.compile(
    r"""(?P<before> (?:(?P<scheme>[a-z][a-z0-9+.:-]*)://)? (?:[^/?\#\\]*@)? )
        (?: \[(?P<ipv6>[0-9a-f:.]+)\] | (?P<host>[\w.-]+) )
        (?: :(?P<port>\d{1,5}) )?
        (?P<after> [/?\#].* )?""",
    re.VERBOSE | re.IGNORECASE,
)


@dataclass(frozen=True)
class Address:
    """A URL or `host:port`, split so that the host and port alone can be replaced."""

    host: str
    port: int
    before: str = ""
    after: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _SHAPE.fullmatch(text.strip())
        if not match:
            raise ValueError(
                "is not the address of one server. Write a URL or host:port, with any of "
                "/ ? # in a password percent-encoded."
            )
        scheme = (match["scheme"] or "").lower()
        if scheme.endswith("+srv"):
            raise ValueError("finds its servers through DNS. Name one server, with its port.")
        # An HTTP client passes the query on. A database's client reads it.
        query = "" if scheme in ("http", "https") else unquote(match["after"] or "")
        if re.search(r"[?&;](host|hostaddr|port)=", query, re.IGNORECASE):
            raise ValueError(
                "names a host or port in its query, which a client would use in place of the "
                "proxy. Put them after the // instead."
            )
        if text.strip().isdecimal():
            raise ValueError(f"is only a port. Write 127.0.0.1:{text.strip()}.")
        port = int(match["port"] or _DEFAULT_PORTS.get(scheme.split("+")[0], 0))
        host = (match["ipv6"] or match["host"]).lower()
        if not 0 < port < 65536:
            raise ValueError(f"needs a port from 1 to 65535, as in {host}:6379.")
        return cls(host, port, match["before"], match["after"] or "")

    @classmethod
    def parse_or_none(cls, text: str | None) -> "Address | None":
        with suppress(ValueError):
            return cls.parse(text or "")
        return None

    @property
    def scheme(self) -> str:
        return self.before.rpartition("://")[0].lower()

    @property
    def login(self) -> str:
        """`user:password` as it is written, or nothing."""
        return self.before.rpartition("://")[2].removesuffix("@")

    def moved_to(self, host: str, port: int) -> str:
        return f"{self.before}{host}:{port}{self.after}"

    def is_allowed(self, allowed_hosts: Collection[str]) -> bool:
        # 0.0.0.0 is where a server listens, so in a plan it is a mistake.
        is_local = is_loopback(self.host) and self.host not in ("0.0.0.0", "::")
        return is_local or matches(self.host, allowed_hosts)


def refusal_of(host: str) -> str:
    return (
        f"{host} is not localhost or a loopback address. If it is yours to test, pass "
        f"--allow-host {host}."
    )
