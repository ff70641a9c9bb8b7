"""The rules that span a plan's sections.

They read the raw data, skipping what is malformed, so that they still run, and every problem is
reported at once, when some other part of the plan does not validate.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from stagestorm.errors import KeyPath, Problem, suggest
from stagestorm.judge.expectations import Expectation
from stagestorm.judge.grammar import Clause, parse_clause
from stagestorm.plan.abort_checks import why_it_always_aborts
from stagestorm.plan.address import Address
from stagestorm.plan.blind_spots import unseen_by_clause
from stagestorm.plan.dependencies import Service
from stagestorm.plan.http_checks import http_fault_problems
from stagestorm.plan.load import kind_of, with_phase_names
from stagestorm.plan.process_checks import process_problems
from stagestorm.plan.routing import routing_problems
from stagestorm.plan.stage_checks import stage_faults
from stagestorm.plan.target import TARGET, TARGET_KINDS
from stagestorm.plan.traffic import SOLE_PHASE
from stagestorm.units import parse_rate

T = TypeVar("T")
Raw = dict[str, Any]


@dataclass(frozen=True)
class Known:
    """What has been worked out from the plan so far. None is not known, or not yet."""

    tags: Collection[str] | None
    peak_per_s: float | None = None


def crosscheck(plan: Raw, known: Known) -> Iterator[Problem]:
    yield from _target(plan)
    yield from _rates(plan)
    yield from _services(plan)
    yield from _variables(plan)
    yield from _window_names(plan)
    yield from _faults(plan)
    yield from stage_faults(plan)
    yield from http_fault_problems(plan)
    yield from routing_problems(plan)
    yield from process_problems(plan)
    for section in ("expect", "steady", "abort"):
        for index, text in enumerate(_list(plan.get(section))):
            if isinstance(text, str):
                found = list(_expectation(plan, text, known))
                if section != "expect" and not found:
                    found += _guard_rail(plan, section, parse_clause(text), known)
                yield from (Problem(message, (section, index)) for message in found)


def remote_hosts(plan: Raw, allowed_hosts: Collection[str]) -> Iterator[Problem]:
    urls: dict[KeyPath, Any] = {("load", "host"): _mapping(plan.get("load")).get("host")}
    for name, dependency in _entries(plan.get("dependencies")):
        urls["dependencies", name, "upstream"] = dependency.get("upstream")
    for kind in ("http", "openai"):
        urls["target", kind] = server = _mapping(plan.get("target")).get(kind)
        urls |= {("target", kind, key): _mapping(server).get(key) for key in ("url", "base_url")}
    for key, url in urls.items():
        address = _attempt(Address.parse, url) if isinstance(url, str) else None
        if address and not address.is_allowed(allowed_hosts):
            yield Problem(refusal_of(address.host), key)


def refusal_of(host: str) -> str:
    return (
        f"{host} is not localhost or a loopback address. If it is yours to test, pass "
        f"--allow-host {host}."
    )


def _target(plan: Raw) -> Iterator[Problem]:
    target, load = plan.get("target"), _mapping(plan.get("load"))
    if "locustfile" not in load:
        if "target" not in plan:
            yield Problem("needs the key 'target'.")
        elif isinstance(target, dict) and not any(target.get(kind) for kind in TARGET_KINDS):
            yield Problem(f"needs exactly one of {', '.join(TARGET_KINDS)}.", ("target",))
        return
    unused: list[KeyPath] = [(key,) for key in ("cases", "check", "consistent") if key in plan]
    unused += [("target", key) for key in _mapping(target) if key != "timeout"]
    for key in unused:
        yield Problem("has no effect: a locustfile makes and checks its own requests.", key)
    host = load.get("host")
    if isinstance(host, str) and not _attempt(Address.parse, host):
        yield Problem(
            "is not a server's address. Write one like http://127.0.0.1:8000.", ("load", "host")
        )


def _rates(plan: Raw) -> Iterator[Problem]:
    if "base" in _mapping(plan.get("load")):
        return
    for index, phase in _phases(plan):
        for key in ("rate", "to"):
            if (rate := _attempt(parse_rate, phase.get(key))) and rate.relative:
                yield Problem(
                    f"{phase[key]} is a multiple of load.base, which is not set. "
                    "Add one, like base: 5/s.",
                    ("load", "phases", index, key),
                )
                return


def _services(plan: Raw) -> Iterator[Problem]:
    services = _mapping(plan.get("services"))
    users: dict[KeyPath, Raw] = {("load",): _mapping(plan.get("load"))}
    users |= {("dependencies", name): entry for name, entry in _entries(plan.get("dependencies"))}
    users |= {("target", k): _mapping(_mapping(plan.get("target")).get(k)) for k in TARGET_KINDS}
    for key, user in users.items():
        if isinstance(service := user.get("service"), str):
            model = _attempt(Service.model_validate, services.get(service))
            if service not in services:
                yield Problem(_unknown("service", service, services), (*key, "service"))
            elif model and not model.listens:
                message = f"{service} has no port. Put {{port}} in its command, or set its `port`."
                yield Problem(message, (*key, "service"))


def _variables(plan: Raw) -> Iterator[Problem]:
    owners: dict[str, str | int] = {}
    for name, dependency in _entries(plan.get("dependencies")):
        key = ("dependencies", name)
        if name == TARGET:
            yield Problem("this name stands for the target's own address. Pick another.", key)
        env = dependency.get("env")
        for variable, template in (
            {env: "{url}"} if isinstance(env, str) else _mapping(env)
        ).items():
            if owners.setdefault(variable, name) != name:
                yield Problem(f"{variable} is set by {owners[variable]} too.", (*key, "env"))
            for word in re.findall(r"\{(\w+)\}", str(template)):
                if word not in (words := ("host", "port", "url")):
                    yield Problem(_unknown("placeholder", word, words), (*key, "env", variable))


def _window_names(plan: Raw) -> Iterator[Problem]:
    seen = set()
    for key, name in _windows(plan):
        if name in seen:
            message = f"another phase or fault is named '{name}'. Give each its own name."
            yield Problem(message, key)
        seen.add(name)


def _faults(plan: Raw) -> Iterator[Problem]:
    for index, fault in _entries(plan.get("faults")):
        if isinstance(name := fault.get("dependency"), str) and name not in _dependencies(plan):
            message = _unknown("dependency", name, _dependencies(plan))
            if name == TARGET:
                message = "only a server target, or a locustfile's load.host, has an address."
            yield Problem(message, ("faults", index, "dependency"))


def _dependencies(plan: Raw) -> list[str]:
    target, load = _mapping(plan.get("target")), _mapping(plan.get("load"))
    has_address = {"http", "openai"} & target.keys() or {"host", "service"} & load.keys()
    return [*_mapping(plan.get("dependencies")), *([TARGET] if has_address else [])]


def _expectation(plan: Raw, text: str, known: Known) -> Iterator[str]:
    try:
        clause = parse_clause(text)
    except ValueError as error:
        yield str(error)
        return
    yield from _unknown_names(plan, clause, known)
    if why := unseen_by_clause(plan, clause):
        yield why
    custom = _mapping(plan.get("metrics"))
    try:
        expectation = Expectation.of(clause, custom)
    except ValueError as error:
        yield str(error)
        return
    phases = {name for key, name in _windows(plan) if key[0] == "load"}
    if expectation.metric.after_fault and (clause.relation != "after" or clause.window in phases):
        yield f"{clause.metric} is measured after a fault: '{clause.metric} < 3s after FAULT'."
    if clause.op == "<" and expectation.bound == 0 and clause.metric not in custom:
        yield f"nothing is below zero. Write {clause.metric} == {clause.value}."


def _guard_rail(plan: Raw, section: str, clause: Clause, known: Known) -> Iterator[str]:
    if clause.window:
        when = "before the first fault" if section == "steady" else "as the run goes"
        yield f"is judged {when}, so it takes no window."
    elif clause.metric in _mapping(plan.get("metrics")):
        yield "a metric of your own is computed only once the run is over."
    elif section == "abort" and (why := why_it_always_aborts(clause, known.peak_per_s)):
        yield why
    elif section == "steady" and not (plan.get("faults") or plan.get("random_faults")):
        yield "there is no fault for it to come before. Put it under expect."


def _unknown_names(plan: Raw, clause: Clause, known: Known) -> Iterator[str]:
    load, windows = _mapping(plan.get("load")), [name for _, name in _windows(plan)]
    if clause.window and clause.window not in windows and "profile" not in load:
        yield _unknown("window", clause.window, windows)
    # A locustfile's tags are the names of its requests, which only running it tells.
    names = {"tag": None if "locustfile" in load else known.tags, "dependency": _dependencies(plan)}
    for kind, name in clause.qualifiers.items():
        if (choices := names.get(kind)) is not None and name not in choices:
            yield _unknown(kind, name, choices)


def _unknown(kind: str, name: str, choices: Collection[str]) -> str:
    return f"unknown {kind} '{name}'. {suggest(name, map(str, choices))}"


def _windows(plan: Raw) -> Iterator[tuple[KeyPath, str]]:
    if name := SOLE_PHASE.get(kind_of(_mapping(plan.get("load"))) or ""):
        yield ("load",), name
    for index, phase in _phases(plan):
        yield ("load", "phases", index), str(phase["name"])
    for index, fault in _entries(plan.get("faults")):
        yield ("faults", index), str(fault.get("name", fault.get("type", index)))


def _phases(plan: Raw) -> list[tuple[str | int, Raw]]:
    return _entries(with_phase_names(_list(_mapping(plan.get("load")).get("phases"))))


def _entries(section: Any) -> list[tuple[str | int, Raw]]:
    """The mappings in a list or a mapping, each with its index or name."""
    items = section.items() if isinstance(section, dict) else enumerate(_list(section))
    return [(key, item) for key, item in items if isinstance(item, dict)]


def _mapping(value: Any) -> Raw:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _attempt(parse: Callable[[Any], T], value: Any) -> T | None:
    with suppress(ValueError):
        return parse(value)
    return None
