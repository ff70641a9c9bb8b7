"""Which dependency a connection to each address is sent to."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from stagestorm.errors import Problem
from stagestorm.hosts import endpoint
from stagestorm.plan.address import Address
from stagestorm.plan.dependencies import Dependency
from stagestorm.targets.http import HttpKind
from stagestorm.targets.openai import OpenAIKind

_TLS_SCHEMES = ("https", "wss", "grpcs", "rediss", "valkeys", "amqps", "bolt+s")
_SAME_HOST = ("127.0.0.1", "localhost")


def has_tls(address: Address) -> bool:
    return address.scheme in _TLS_SCHEMES


def endpoints(address: Address) -> list[str]:
    """Each spelling that a client may use for it."""
    hosts = _SAME_HOST if address.host in _SAME_HOST else (address.host,)
    return [endpoint(host, address.port) for host in hosts]


def keeps_its_url(dependency: Dependency) -> bool:
    """A certificate, a cookie and a signature hold only for the upstream's own name."""
    if not (address := dependency.address) or not has_tls(address):
        return False
    # With its bytes only passed on, the proxy's address is as good as 127.0.0.1's own.
    needs_name = address.scheme == "https" or address.host != _SAME_HOST[0]
    return needs_name and any("{url}" in template for template in dependency.env.values())


def routed(
    dependencies: Mapping[str, Dependency], target: Address | None
) -> dict[str, list[Address]]:
    """By dependency, the addresses that lead to it.

    An address leads to one only: to whichever claims it, or else to the first that would keep it.
    """
    addresses = {name: dependency.claims for name, dependency in dependencies.items()}
    claimed = [address for claims in addresses.values() for address in claims]
    taken = {endpoints(address)[0] for address in (*claimed, target) if address}
    for name, dependency in dependencies.items():
        own = dependency.address
        wants_own = keeps_its_url(dependency) or not dependency.env
        if own and wants_own and (place := endpoints(own)[0]) not in taken:
            addresses[name].append(own)
            taken.add(place)
    return addresses


def valid_dependencies(plan: Mapping[str, Any]) -> dict[str, Dependency]:
    """Of a plan that need not be valid as a whole."""
    section, found = plan.get("dependencies"), {}
    for name, raw in section.items() if isinstance(section, dict) else ():
        with suppress(ValidationError):
            found[name] = Dependency.model_validate(raw)
    return found


def routing_problems(plan: Mapping[str, Any]) -> Iterator[Problem]:
    owners: dict[str, str] = {}
    targets = {place for address in _target_addresses(plan) for place in endpoints(address)}
    for name, dependency in valid_dependencies(plan).items():
        key = ("dependencies", name, "replaces" if dependency.replaces else "upstream")
        for address in dependency.claims:
            place, shown = endpoints(address)[0], endpoint(address.host, address.port)
            if place in targets:
                yield Problem(
                    f"{shown} is the target's own address, so the load would go to {name} too. "
                    f"Give {name} an `env` instead, or aim the faults at `target`.",
                    key,
                )
            elif owners.setdefault(place, name) != name:
                yield Problem(
                    f"{shown} leads to {owners[place]} already, and a connection does not tell "
                    "which of the two it is for. Make them one dependency and aim faults by "
                    "`path`, or reach one of them through `env`.",
                    key,
                )
            elif has_tls(address) and not _can_take_tls(dependency, address):
                yield Problem(
                    f"{address.scheme}:// has TLS, which the proxy ends only in front of a server "
                    "that speaks HTTP. If this one does, write its upstream as an http:// URL. "
                    f"If it speaks TLS itself, write `replaces: {shown}`.",
                    key,
                )


def _target_addresses(plan: Mapping[str, Any]) -> Iterator[Address]:
    for key, model in (("http", HttpKind), ("openai", OpenAIKind)):
        with suppress(ValidationError, KeyError, TypeError):
            yield from filter(None, [model.model_validate(plan["target"][key]).address])
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        yield Address.parse(plan["load"]["host"])


def _can_take_tls(dependency: Dependency, replaced: Address) -> bool:
    if upstream := dependency.address:
        return has_tls(upstream) or upstream.scheme == "http"
    return replaced.scheme in ("https", "wss")
