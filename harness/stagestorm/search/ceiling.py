"""With a host allowed, requests may cost money, so a search stays within the plan's own load."""

import math

from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.traffic import DEFAULT_DURATION_S, Locustfile, Users


def default_max(loaded: LoadedPlan) -> float:
    """The highest load with no `--max`: requests a second, or in a closed loop, users."""
    if not loaded.draft.allowed_hosts:
        return math.inf
    source = loaded.traffic.source
    if isinstance(source, Users):
        return source.count
    if isinstance(source, Locustfile):
        # A shape class sets its own users, in trials too. A slow spawn may never reach `users`.
        spawned = (source.spawn_rate or math.inf) * (source.duration_s or DEFAULT_DURATION_S)
        return max(1, int(min(source.users or 1, spawned)))
    return source.peak_per_s


def ceiling_line(load: str, is_default: bool) -> str:
    if is_default:
        return (
            f"A host is allowed, so no trial goes above the plan's own peak of {load}. "
            "To go higher, give --max."
        )
    return f"A host is allowed, and no trial goes above {load}."
