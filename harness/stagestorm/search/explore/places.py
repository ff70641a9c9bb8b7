"""Finds the places that a trial used, and how much it used each."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from stagestorm.faults.stage import StageFault
from stagestorm.judge.ledger import Selection
from stagestorm.plan.dependencies import speaks_http
from stagestorm.plan.model import Plan
from stagestorm.record.events import PART_KNOWN, PART_RAN
from stagestorm.search.explore.model import Aim, FaultPlace

# A language model is not a lookup: its reply is the answer itself, or is never empty.
_MODEL_PATHS = re.compile(
    r"/(completions|messages|responses|embeddings|api/chat|api/generate)/?$|generateContent$"
)
_NEVER_LOOKUPS = ("guard", "route")
_SHARE_WITHIN_CALLER = 0.9
_CLOCK_SLACK_S = 0.002


@dataclass(frozen=True)
class UsedPlaces:
    places: tuple[FaultPlace, ...]
    stage_of: dict[str, str]
    """For each stage or part, the stage that it is or belongs to."""
    last: frozenset[str]
    """The stages that no other depends on."""


def used_places(requests: Selection, plan: Plan) -> UsedPlaces:
    """`plan` is the user's own, with its faults."""
    recording, scope, sent = requests.ledger.recording, requests.scope, max(1, requests.count())
    known = {row["subject"]: row for row in _events(requests, PART_KNOWN).to_dict("records")}
    ran = _events(requests, PART_RAN)
    calls = recording.read("calls", ["at_s", "dependency", "path", "duration_ms"])
    calls = calls[(calls["at_s"] >= scope.start_s) & (calls["at_s"] < scope.end_s)]
    dependencies = []
    for name, dependency in plan.dependencies.items():
        own = calls[calls["dependency"] == name]
        http = speaks_http(dependency, plan.services) and name in requests.ledger.outline.counted
        is_model = dependency.simulate or any(map(_MODEL_PATHS.search, set(own["path"].dropna())))
        use = round(len(own) / sent, 3) if http else None
        lookup = http and not is_model
        dependencies.append(
            FaultPlace(name, "dependency", use, http, True, lookup, _caller(own, ran))
        )
    # A stage may check what its dependency sent. Emptying it from outside would get past that.
    callers = {place.caller for place in dependencies if place.lookup}
    ran = ran[ran["request"].isin(np.flatnonzero(requests.mask))]
    parts = [
        _part(str(name), facts, ran[ran["subject"] == name], sent, name in callers)
        for name, facts in known.items()
    ]
    return UsedPlaces(
        _with_plan_faults(parts, dependencies, plan),
        {str(name): str(facts["stage"]) for name, facts in known.items()},
        frozenset(str(facts["stage"]) for facts in known.values() if facts["last"]),
    )


def _events(requests: Selection, kind: str) -> pd.DataFrame:
    """With a column for each key of their data."""
    columns = ["at_s", "subject", "request", "data"]
    events = requests.ledger.recording.read("events", columns, {"type": [kind]})
    return events.join(pd.DataFrame([json.loads(data) for data in events["data"]], events.index))


def _part(
    name: str, facts: dict[Any, Any], ran: pd.DataFrame, sent: int, calls_a_lookup: bool
) -> FaultPlace:
    found = len(ran) > 0 and bool(ran["found"].any()) and facts["kind"] not in _NEVER_LOOKUPS
    lookup = (found or facts["kind"] == "enrich") and not (facts["last"] or calls_a_lookup)
    return FaultPlace(name, "stage", round(len(ran) / sent, 3), inner=facts["inner"], lookup=lookup)


def _caller(calls: pd.DataFrame, ran: pd.DataFrame) -> str:
    """The part that was running throughout nearly every call. Of several, the least busy."""
    if calls.empty or ran.empty:
        return ""
    began_s = calls["at_s"].to_numpy()
    ended_s = began_s + calls["duration_ms"].fillna(0).to_numpy() / 1000
    busy_ms = {}
    for name, own in ran.sort_values("at_s").groupby("subject", observed=True):
        from_s = own["at_s"].to_numpy()
        until_s = np.maximum.accumulate(from_s + own["ms"].to_numpy() / 1000)
        latest = np.searchsorted(from_s, began_s, "right") - 1
        within = (latest >= 0) & (until_s[latest] + _CLOCK_SLACK_S >= ended_s)
        if within.mean() >= _SHARE_WITHIN_CALLER:
            busy_ms[str(name)] = own["ms"].sum()
    return min(busy_ms, key=busy_ms.__getitem__, default="")


def _with_plan_faults(
    parts: list[FaultPlace], dependencies: list[FaultPlace], plan: Plan
) -> tuple[FaultPlace, ...]:
    """Adds the functions that the plan's own faults name, and the exceptions that they raise."""
    places = {(place.aim, place.name): place for place in (*parts, *dependencies)}
    for fault in plan.faults:
        if not isinstance(fault, StageFault):
            continue
        if fault.call:
            places.setdefault(("call", fault.call), FaultPlace(fault.call, "call"))
        aim: Aim = "call" if fault.call else "stage"
        if not (place := places.get((aim, fault.aim))):
            continue
        if fault.named_error:
            places[aim, place.name] = replace(place, error=fault.named_error)
        elif fault.explore.empties and fault.call:
            places[aim, place.name] = replace(place, lookup=True)
    return tuple(places.values())
