"""A client that was told when to come back, and came back sooner.

The proxy cannot tell which request made a call, and many requests may send the same body. So a
repeat is proof only where bodies are unique, and elsewhere the proof is by counting.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagestorm.judge.calls import calls_in
from stagestorm.judge.findings.bodies import (
    Columns,
    Wanted,
    bodies_of,
    call_parts,
    most_requests_bring_a_body,
    new_bodies_keep_coming,
    served_once,
)
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Mask, Scope, whole_run
from stagestorm.judge.summary import Finding
from stagestorm.outcomes import Outcome
from stagestorm.units import format_ms, format_s

# A call is early only if it comes within this much of the wait, as clocks and dates are rounded.
_EARLY = 0.8
_FEWEST = 10


def retry_after_ignored(ledger: Ledger) -> Iterator[Finding]:
    for dependency, refused in ledger.once(_refusals).items():
        asked_s = float(refused["retry_after_s"].median())
        if evidence := (
            _repeats(ledger, dependency, refused) or _too_many(ledger, dependency, refused, asked_s)
        ):
            yield Finding(
                "retry_after_ignored",
                f"{dependency} asked with Retry-After for a wait of {format_s(round(asked_s, 2))}, "
                f"but {evidence}.",
            )


def _refusals(ledger: Ledger) -> dict[str, pd.DataFrame]:
    """The calls that were told to wait, for each dependency that has enough of them to judge."""
    found = {
        dependency: _calls(
            ledger, dependency, ["fingerprint", "status", "retry_after_s"], _is_refused
        )
        for dependency in ledger.outline.counted
        if (calls_in(ledger, whole_run(ledger.outline), dependency) >= 400).sum() >= _FEWEST
    }
    return {name: refused for name, refused in found.items() if len(refused) >= _FEWEST}


def _calls(ledger: Ledger, dependency: str, columns: Sequence[str], wanted: Wanted) -> pd.DataFrame:
    parts = [pd.DataFrame(part) for part in call_parts(ledger, dependency, columns, wanted)]
    return pd.concat(parts, ignore_index=True)


def _is_refused(calls: Columns | pd.DataFrame) -> Mask:
    return np.asarray((calls["status"] >= 400) & (calls["retry_after_s"] > 0))


def _is_among(fingerprints: NDArray[np.int64], bodies: NDArray[np.int64]) -> Mask:
    """`np.isin` would sort the bodies anew for each part."""
    if not len(bodies):
        return np.zeros(len(fingerprints), dtype=bool)
    nearest = bodies.take(np.searchsorted(bodies, fingerprints), mode="clip")
    return np.asarray(nearest == fingerprints)


def _bodies_are_unique(ledger: Ledger, dependency: str) -> bool:
    if not served_once(ledger, dependency):
        return False
    # Few bodies mean a small share of the requests, or else a cache.
    return most_requests_bring_a_body(ledger, dependency) or (
        ledger.once(_too_few_waited) and new_bodies_keep_coming(ledger, dependency)
    )


def _too_few_waited(ledger: Ledger) -> bool:
    """A request that obeys a refusal waits, or else fails or falls back.

    The refusals of all dependencies are taken together, as a request does not say whose it got.
    """
    refusals = ledger.once(_refusals).values()
    wait_s = _EARLY * min(float(refused["retry_after_s"].median()) for refused in refusals)
    first_s = min(float(refused["at_s"].min()) for refused in refusals)
    last_s = max(float(refused["at_s"].max()) for refused in refusals)
    in_flight = (ledger.due_s <= last_s) & ~(ledger.ended_s < first_s)
    waits = np.nansum(ledger.latency_ms[in_flight] / 1000 // wait_s)
    gave_up = np.count_nonzero(in_flight & ~ledger.ended_in([Outcome.OK]))
    return bool(sum(map(len, refusals)) >= 1.25 * (waits + gave_up) + _FEWEST)


def _repeats(ledger: Ledger, dependency: str, refused: pd.DataFrame) -> str | None:
    if not _bodies_are_unique(ledger, dependency):
        return None
    suspects = np.unique(refused["fingerprint"])
    columns = ["fingerprint", "status", "duration_ms", "retry_after_s"]
    calls = _calls(ledger, dependency, columns, lambda c: _is_among(c["fingerprint"], suspects))
    calls = calls.sort_values("at_s")
    next_s = calls.groupby("fingerprint")["at_s"].shift(-1)
    waited_s = next_s - calls["at_s"] - calls["duration_ms"] / 1000
    early = _is_refused(calls) & (waited_s > -0.01) & (waited_s < _EARLY * calls["retry_after_s"])
    # Two requests that happen to share a body must not be enough.
    bodies = calls.loc[early, "fingerprint"].nunique()
    if bodies < max(_FEWEST, len(suspects) / 4):
        return None
    usual_ms = max(0.0, round(1000 * float(waited_s[early].median())))
    return (
        f"{int(early.sum()):,} of the {len(refused):,} calls that it refused were "
        f"repeated sooner, typically after {format_ms(usual_ms)}"
    )


def _too_many(ledger: Ledger, dependency: str, refused: pd.DataFrame, asked_s: float) -> str | None:
    """In a slot shorter than the wait, a request that obeys has each call refused once at most."""
    first_s = float(refused["at_s"].min())
    if not (requests_before := ledger.select(Scope(0.0, first_s)).count(ledger.ended_s < first_s)):
        return None
    bodies, calls_before = bodies_of(ledger, dependency, lambda calls: calls["at_s"] < first_s)
    usual = max(1.0, calls_before / requests_before)
    # A body not seen before may be a fallback's, such as the same question for another model.
    known = _is_among(refused["fingerprint"].to_numpy(), bodies)
    refused_s = refused.loc[known & (refused["retry_after_s"] >= asked_s), "at_s"]
    slot_s = _EARLY * asked_s
    slots, refusals = np.unique((refused_s - first_s) // slot_s, return_counts=True)
    starts_s = first_s + slots * slot_s
    # Work may go on after a timeout, so such a request is never taken to have ended.
    ended_s = np.sort(ledger.ended_s[~ledger.timed_out & ~np.isnan(ledger.ended_s)], kind="stable")
    in_flight = np.searchsorted(np.sort(ledger.due_s, kind="stable"), starts_s + slot_s)
    in_flight -= np.searchsorted(ended_s, starts_s)
    most = round(usual * int(in_flight.sum()))
    if refusals.sum() < 1.25 * most + _FEWEST:
        return None
    return (
        f"it had to refuse {int(refusals.sum()):,} calls, where requests that waited could have "
        f"made {most:,} at most"
    )
