"""The rules that tie process faults to a plan's target and services. They read the raw data."""

from collections.abc import Iterator
from typing import Any

from stagestorm.errors import Problem, suggest
from stagestorm.plan.model import Target
from stagestorm.units import count_of

_ON_ACTORS = ("kill_actor", "pause_actor", "memory_pressure", "cpu_pressure")
_ONLY_RELAYS = "a server target runs in no actor: the actors only relay its requests."


def process_problems(plan: dict[str, Any]) -> Iterator[Problem]:
    target = _mapping(plan.get("target"))
    services = [str(name) for name in _mapping(plan.get("services"))]
    is_server = bool(target.keys() & {"http", "openai"})
    no_actors = _ONLY_RELAYS if is_server else None
    if "locustfile" in _mapping(plan.get("load")):
        no_actors = "a locustfile runs in no actor."
    elif is_server and "memory_limit" in target:
        yield Problem(_ONLY_RELAYS, ("target", "memory_limit"))
    actors = _whole(target.get("actors", Target().actors))
    faults = plan.get("faults")
    for index, fault in enumerate(map(_mapping, faults if isinstance(faults, list) else ())):
        kind, name, actor = fault.get("type"), fault.get("service"), _whole(fault.get("actor"))
        if kind in _ON_ACTORS and no_actors:
            message = f"{no_actors} To end a server that the plan starts, use kill_service."
            yield Problem(message, ("faults", index, "type"))
        elif kind in _ON_ACTORS and actors and actor and actor >= actors:
            has = count_of(actors, "actor")
            message = f"there is no actor {actor}. The target has {has}, counted from 0."
            yield Problem(message, ("faults", index, "actor"))
        elif kind == "kill_service" and isinstance(name, str | int) and str(name) not in services:
            message = f"unknown service '{name}'. {suggest(str(name), services)}"
            yield Problem(message, ("faults", index, "service"))


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _whole(value: Any) -> int | None:
    return int(value) if str(value).isdecimal() else None
