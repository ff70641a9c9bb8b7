"""Which dependencies speak HTTP, and the rule that HTTP faults aim only at those."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stagestorm.errors import Problem
from stagestorm.plan.dependencies import Dependency, Service
from stagestorm.plan.fault import fault_class, fault_types

_WEB = ("http", "https", "ws", "wss")
_DEPENDENCIES = TypeAdapter(dict[str, Dependency])
_SERVICES = TypeAdapter(dict[str, Service])


def speaks_http(dependency: Dependency, services: Mapping[str, Service]) -> bool:
    if dependency.address:
        return dependency.address.scheme in ("http", "https")
    if any(address.scheme in _WEB for address in dependency.claims):
        return True
    return not dependency.service or bool(services[dependency.service].ready)


def http_fault_problems(plan: Mapping[str, Any]) -> Iterator[Problem]:
    """Says nothing of what is malformed or unknown, which other checks report."""
    try:
        dependencies = _DEPENDENCIES.validate_python(plan.get("dependencies", {}))
        services = _SERVICES.validate_python(plan.get("services", {}))
    except ValidationError:
        return
    faults = plan.get("faults")
    for index, fault in enumerate(faults if isinstance(faults, list) else ()):
        if not isinstance(fault, dict) or fault.get("type") not in [
            t for t in fault_types() if fault_class(t).family == "http"
        ]:
            continue
        dependency = dependencies.get(name := str(fault.get("dependency")))
        if not dependency or (dependency.service and dependency.service not in services):
            continue
        if not speaks_http(dependency, services):
            remedy = (
                f"give the service {dependency.service} a `ready` path"
                if dependency.service
                else "write its upstream as an http:// or https:// URL"
            )
            yield Problem(
                f"{fault['type']} needs a dependency that speaks HTTP. If {name} does, {remedy}. "
                "If not, use a TCP fault, such as latency or disconnect.",
                ("faults", index, "dependency"),
            )
