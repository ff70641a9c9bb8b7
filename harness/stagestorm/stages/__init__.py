"""Resilient Stageflow parts for your own pipelines.

They need only Stageflow. Each keeps its state in the instance, so make one and share it among
the runs of one event loop.
"""

from stagestorm.stages._agents import (
    AgentWatchdog,
    EscalationStage,
    WatchedToolRegistry,
    calibration_error,
)
from stagestorm.stages._breaker import BreakerOpenError, CircuitBreaker
from stagestorm.stages._data import (
    Chunk,
    ChunkAssemblerStage,
    ChunkingStage,
    ChunkManifest,
    DeduplicationStage,
    DriftDetectorStage,
    FilterValidationStage,
    IdempotentBatchStage,
)
from stagestorm.stages._failure import failure
from stagestorm.stages._fallback import FallbackChainStage
from stagestorm.stages._guards import (
    InjectionGuard,
    InputLimitsGuard,
    LlmPass,
    NerPass,
    PolicyGuard,
    RedactionStage,
    ToolCallGuard,
    ValidatingGuard,
)
from stagestorm.stages._resilience import (
    CacheStage,
    ExplainableRouter,
    LoadSheddingStage,
    RateLimitInterceptor,
    RouteVote,
    failure_data,
)
from stagestorm.stages._retry import RetryStage

__all__ = [
    "AgentWatchdog",
    "BreakerOpenError",
    "CacheStage",
    "Chunk",
    "ChunkAssemblerStage",
    "ChunkManifest",
    "ChunkingStage",
    "CircuitBreaker",
    "DeduplicationStage",
    "DriftDetectorStage",
    "EscalationStage",
    "ExplainableRouter",
    "FallbackChainStage",
    "FilterValidationStage",
    "IdempotentBatchStage",
    "InjectionGuard",
    "InputLimitsGuard",
    "LlmPass",
    "LoadSheddingStage",
    "NerPass",
    "PolicyGuard",
    "RateLimitInterceptor",
    "RedactionStage",
    "RetryStage",
    "RouteVote",
    "ToolCallGuard",
    "ValidatingGuard",
    "WatchedToolRegistry",
    "calibration_error",
    "failure",
    "failure_data",
]
