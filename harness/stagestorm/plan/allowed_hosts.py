"""What `--allow-host` takes: a name or an address, in which `*` stands for any text."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from stagestorm.errors import SetupError

_NAME = re.compile(r"[\w*-]+(\.[\w*-]+)*\.?")
_EXAMPLES = "Write one like api.example.com, 10.0.0.7 or '*.example.com'."


def checked_hosts(values: Iterable[str]) -> list[str]:
    """Raises SetupError. A URL is refused, as its whole host is more than it seems to allow."""
    hosts = list(values)
    if problems := [_problem(host) for host in hosts if not _is_host(host)]:
        raise SetupError(*problems)
    return hosts


def checked_host(value: str) -> str:
    """Raises ValueError."""
    if not _is_host(value):
        raise ValueError(_problem(value))
    return value


def allow_host_flags(hosts: Iterable[str]) -> list[str]:
    return [word for host in hosts for word in ("--allow-host", host)]


def _is_host(value: object) -> bool:
    if not isinstance(value, str):
        return False
    with suppress(ValueError):
        return bool(ipaddress.IPv6Address(value.removeprefix("[").removesuffix("]")))
    return bool(_NAME.fullmatch(value))


def _problem(value: object) -> str:
    """Of a URL only the host is quoted, since the rest may hold a password."""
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
