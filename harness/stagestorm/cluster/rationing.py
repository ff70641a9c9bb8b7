"""A node's share of a fault that is a budget for the whole run."""

from stagestorm.plan.faults import Fault
from stagestorm.plan.faults.http import RateLimit


def rationed(fault: Fault, share: float) -> Fault:
    """A limit is whole calls, so its window is stretched to keep the rate exact."""
    if not isinstance(fault, RateLimit):
        return fault
    limit = max(1, round(fault.limit * share))
    window_s = fault.window_s * limit / (fault.limit * share)
    burst = fault.burst and max(1, round(fault.burst * share))
    return fault.model_copy(update={"limit": limit, "window_s": window_s, "burst": burst})
