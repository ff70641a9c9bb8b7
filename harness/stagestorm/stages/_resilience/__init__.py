"""Parts that route requests, and keep load within bounds."""

from stagestorm.stages._failure import failure_data
from stagestorm.stages._resilience.cache import CacheStage
from stagestorm.stages._resilience.rate_limit import RateLimitInterceptor
from stagestorm.stages._resilience.router import ExplainableRouter, RouteVote
from stagestorm.stages._resilience.shedding import LoadSheddingStage

__all__ = [
    "CacheStage",
    "ExplainableRouter",
    "LoadSheddingStage",
    "RateLimitInterceptor",
    "RouteVote",
    "failure_data",
]
