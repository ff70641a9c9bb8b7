"""The actors' resident memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured, Why
from stagestorm.judge.scope import Scope
from stagestorm.record.tables import Floats


class _ActorSamples(NamedTuple):
    actor: str
    at_s: Floats
    rss_bytes: Floats
    died_s: Floats


def peak_memory(requests: Selection) -> Measure:
    """The largest resident size of any one actor."""
    samples = _within(requests.ledger, requests.scope)
    return _largest(requests.ledger, (own.rss_bytes.max() for own in samples))


def memory_growth(requests: Selection) -> Measure:
    """The most that any one actor gained from the window's start to its end."""
    samples = actor_memory(requests.ledger, requests.scope)
    return _largest(requests.ledger, (max(0.0, rss[-1] - rss[0]) for _, _, rss in samples))


def _largest(ledger: Ledger, bytes_by_actor: Iterable[float]) -> Measure:
    if ledger.outline.remote:
        raise Unmeasured(Why.REMOTE_MEMORY)
    if (largest := max(bytes_by_actor, default=None)) is None:
        raise Unmeasured(Why.NO_MEMORY)
    return Measure.exact(float(largest))


def actor_memory(ledger: Ledger, scope: Scope) -> Iterator[tuple[str, Floats, Floats]]:
    """Each actor's name, and the times and bytes of its samples, if there are two or more.

    A replacement actor's samples continue from the dead actor's level. Otherwise an actor that
    leaked until it was killed would seem not to have grown.
    """
    for name, at_s, rss_bytes, deaths_s in _within(ledger, scope):
        if len(at_s) < 2:
            continue
        steps = np.diff(rss_bytes)
        # A death is noticed a moment before or after the last sample of the dead process.
        for died_s in deaths_s:
            steps[(at_s[1:] > died_s - 1) & (at_s[:-1] < died_s + 1) & (steps < 0)] = 0
        yield name, at_s, rss_bytes[0] + np.concatenate([[0.0], np.cumsum(steps)])


def _within(ledger: Ledger, scope: Scope) -> Iterator[_ActorSamples]:
    for own in ledger.once(_by_actor):
        span = slice(
            own.at_s.searchsorted(scope.start_s), own.at_s.searchsorted(scope.end_s, "right")
        )
        if len(at_s := own.at_s[span]):
            yield own._replace(at_s=at_s, rss_bytes=own.rss_bytes[span])


def _by_actor(ledger: Ledger) -> list[_ActorSamples]:
    columns, deaths = ["at_s", "process", "rss_bytes"], ledger.deaths
    samples = ledger.recording.read("resources", columns, {"role": ["actor"]}).sort_values("at_s")
    return [
        _ActorSamples(
            str(name),
            own["at_s"].to_numpy(np.float64),
            own["rss_bytes"].to_numpy(np.float64),
            deaths.loc[deaths["subject"] == name, "at_s"].to_numpy(np.float64),
        )
        for name, own in samples.groupby("process", observed=True)
    ]
