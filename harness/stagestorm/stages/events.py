"""The Stageflow events that Stagestorm understands.

The names and keys are the whole contract: any pipeline can emit them with
`ctx.try_emit_event(name, data)` and never import Stagestorm.
"""

ROUTE_DECIDED = "route.decided"
"""A router chose. Keys: `stage`, `route`."""

FALLBACK_USED = "fallback.used"
"""A fallback answered, which makes an acceptable answer `degraded`. Keys: `stage`, `tier`."""

RETRY_SCHEDULED = "retry.scheduled"
"""A failed attempt will be repeated. Keys: `stage`, `attempt` (the one that failed, from 1)."""

RETRY_EXHAUSTED = "retry.exhausted"
"""A retry gave up. Keys: `stage`, `attempts`."""

BREAKER_CHANGED = "breaker.changed"
"""A breaker changed state. Keys: `breaker`, `state` (`closed`, `open` or `half_open`)."""
