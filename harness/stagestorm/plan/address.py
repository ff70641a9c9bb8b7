"""The address of a server, and the hosts that `--allow-host` lets a run reach."""

import ipaddress
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from stagestorm.errors import SetupError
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
_ADDRESS = re.compile(
    r"""(?P<before> (?:(?P<scheme>[a-z][a-z0-9+.:-]*)://)? (?:[^/?\#\\]*@)? )
        (?: \[(?P<ipv6>[0-9a-f:.]+)\] | (?P<host>[\w.-]+) )
        (?: :(?P<port>\d{1,5}) )?
        (?P<after> [/?\#].* )?""",
    re.VERBOSE | re.IGNORECASE,
)

_HOST_PATTERN = re.compile(r"[\w*-]+(\.[\w*-]+)*\.?")
_EXAMPLES = "Write one like api.example.com, 10.0.0.7 or '*.example.com'."


@dataclass(frozen=True)
class Address:
    """A URL or `host:port`, split so that the host and port alone can be replaced."""

    host: str
    port: int
    before: str = ""
    after: str = ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text.strip())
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


def checked_hosts(values: Iterable[str]) -> list[str]:
    """Each is a name or an address, in which `*` stands for any text. Raises SetupError.

    A URL is refused, because it would allow its whole host and not only the path that it shows.
    """
    hosts = list(values)
    if problems := [_why_not_a_host(host) for host in hosts if not _is_host(host)]:
        raise SetupError(*problems)
    return hosts


def checked_host(value: str) -> str:
    """Raises ValueError."""
    if not _is_host(value):
        raise ValueError(_why_not_a_host(value))
    return value


def allow_host_flags(hosts: Iterable[str]) -> list[str]:
    return [word for host in hosts for word in ("--allow-host", host)]


def _is_host(value: object) -> bool:
    if not isinstance(value, str):
        return False
    with suppress(ValueError):
        return bool(ipaddress.IPv6Address(value.removeprefix("[").removesuffix("]")))
    return bool(_HOST_PATTERN.fullmatch(value))


def _why_not_a_host(value: object) -> str:
    """Quotes only the host of a URL, since the rest may hold a password."""
    if not isinstance(value, str):
        return f"a host is text, not {type(value).__name__}. {_EXAMPLES}"
    if not value.strip():
        return f"the host is empty. {_EXAMPLES}"
    if len(parts := value.replace(",", " ").split()) > 1 and all(map(_is_host, parts)):
        return f"'{value}' is {len(parts)} hosts. Give each on its own."
    if value.startswith(".") and _is_host(f"*{value}"):
        return f"'{value}' starts with a dot. For every host under it, write '*{value}'."
    with suppress(ValueError):
        if "/" in value and ipaddress.ip_network(value, strict=False):
            return f"'{value}' is a network. Name each address, or write a pattern like '10.0.0.*'."
    with suppress(ValueError):
        if _is_host(host := urlsplit(value if "://" in value else f"//{value}").hostname):
            return (
                "it takes a host alone, with no scheme, port or path, and stands for all of that "
                f"host's ports. Write '{host}'."
            )
    shown = "a value" if re.search("[@?]", value) else repr(value)
    return f"{shown} is not a host. {_EXAMPLES}"
