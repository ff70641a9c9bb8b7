"""What each kind of target cannot show. Like `crosschecks`, it reads the raw data.

A bound on such a thing would hold whatever the target did, so it is refused.
"""

from typing import Any

from stagestorm.judge.grammar import OF_FALLBACKS, Clause
from stagestorm.judge.replies import TOKEN_FIGURES

HTTP_NEVER_BLOCKS = (
    "no reply of an http target counts as blocked. Check a refusal's body under a case's expect, "
    "or bound its status, as in status_403_rate < 5%."
)

_OF_TOKENS = tuple(f"{name}_" for name in TOKEN_FIGURES)
_OF_MEMORY = ("peak_memory", "memory_growth")
_OF_BREAKERS = ("breaker_open_time", "breaker_close_time")
_OF_BLOCKS = ("blocked", "blocked_rate")


def unseen_by_clause(plan: dict[str, Any], clause: Clause) -> str | None:
    """Why the plan's target cannot show what the clause is about, if it cannot."""
    target, metric = _mapping(plan.get("target")), clause.metric.lower()
    if "stage" in clause.qualifiers and "pipeline" not in target:
        return "only a pipeline target has stages."
    if clause.metric in _mapping(plan.get("metrics")):
        return None
    if "locustfile" in _mapping(plan.get("load")):
        unseen = metric in (*_OF_MEMORY, *_OF_BREAKERS, *OF_FALLBACKS, *_OF_BLOCKS)
        unseen |= metric.startswith(_OF_TOKENS)
        return f"a locustfile's requests do not show {metric}." if unseen else None
    if not target.keys() & {"http", "openai"}:
        return None
    if metric in _OF_MEMORY:
        return f"{metric} is of the actors, and a server target runs in none."
    if metric in _OF_BREAKERS:
        return "a server's replies do not show its breakers. Bound its recovery instead."
    if metric in OF_FALLBACKS and not target.get("degraded_when"):
        return (
            "a server's fallback is seen only by its reply. Say how in target.degraded_when, "
            "as in {source: cache}."
        )
    return HTTP_NEVER_BLOCKS if metric in _OF_BLOCKS and "http" in target else None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
