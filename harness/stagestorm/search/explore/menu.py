"""The faults that are fair to aim at a place."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from stagestorm.search.explore.model import ExploreSettings, FaultPlace, Observation, TrialFault

TYPES = (
    *("stage_empty", "stage_error", "stage_hang", "stage_delay"),
    *("http_empty", "http_status", "http_delay", "http_malformed", "http_truncated"),
    *("disconnect", "timeout", "latency"),
)
HANGING = ("stage_hang", "timeout")

_MIN_DELAY_S = 0.25
_DELAY_IN_LATENCIES = 3
_MIN_MILD_DELAY_MS = 10


class Menu(NamedTuple):
    main: list[TrialFault]
    """One of each way to break: finding nothing, failing and hanging."""
    minor: list[TrialFault]


def menu_of(place: FaultPlace, healthy: Observation, terms: ExploreSettings) -> Menu:
    fault = partial(TrialFault, aim=place.aim, place=place.name)
    if place.aim != "dependency":
        error = partial(fault, "stage_error", error=place.error)
        main = [*[fault("stage_empty")] * place.lookup, error(), fault("stage_hang")]
        minor = [fault("stage_delay", delay_ms=ms) for ms in _delays_ms(healthy)]
        if place.inner:
            minor += [error(share=0.5), error(error="TimeoutError")]
    elif place.http:
        refusal = partial(fault, "http_status", status=503)
        main = [*[fault("http_empty")] * place.lookup, refusal(), fault("timeout")]
        minor = [
            fault("disconnect"),
            *(fault("http_delay", delay_ms=ms) for ms in _delays_ms(healthy)),
            *(fault("http_malformed"), refusal(status=429)),
            *(fault("http_truncated"), refusal(share=0.5)),
        ]
    else:
        main = [fault("disconnect"), fault("timeout")]
        minor = [fault("latency", delay_ms=ms) for ms in _delays_ms(healthy)]
    return Menu(*([f for f in faults if not _skipped(f, terms)] for faults in (main, minor)))


def _skipped(fault: TrialFault, terms: ExploreSettings) -> bool:
    names = {fault.type, fault.place, f"{fault.type}:{fault.place}"}
    return any(name in names or fault.place.startswith(f"{name}.") for name in terms.skip)


def _delays_ms(healthy: Observation) -> Iterator[int]:
    """One that is felt, and if that alone would break a bound on latency, one that would not."""
    felt_ms = _rounded(1000 * max(_MIN_DELAY_S, _DELAY_IN_LATENCIES * healthy.p95_s))
    yield felt_ms
    if healthy.headroom_s is not None:
        mild_ms = _rounded(1000 * healthy.headroom_s / 3)
        if _MIN_MILD_DELAY_MS <= mild_ms < felt_ms:
            yield mild_ms


def _rounded(value_ms: float) -> int:
    """Down, and coarsely, so that two explorations of one target try the same."""
    steps = (int(step * 10**power) for power in range(1, 7) for step in (1, 2.5, 5))
    return max((step for step in steps if step <= value_ms), default=0)
