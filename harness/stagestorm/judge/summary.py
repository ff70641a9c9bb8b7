"""What the judge says of a run. `summary.json` is this, and every view is drawn from it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from stagestorm.judge.calls import CallSummary
from stagestorm.judge.exchanges import ExchangeSummary
from stagestorm.judge.expectations import Judged
from stagestorm.outcomes import ExitCode, Verdict
from stagestorm.record.folder import unwritable, write_whole
from stagestorm.record.manifest import Node, TcpProxyKind
from stagestorm.record.outbound import Contact

SUMMARY = "summary.json"


@dataclass(frozen=True)
class Percentiles:
    """None where there was nothing to measure."""

    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class WindowSummary:
    kind: str
    description: str
    start_s: float
    duration_s: float
    scheduled: int
    qps: float
    outcomes: dict[str, int]
    latency_ms: Percentiles
    peak_memory_bytes: int | None
    recovery: str | None = None
    recovery_s: float | None = None
    memory_growth_bytes: int | None = None
    fallback_rate: float | None = None
    route_accuracy: float | None = None
    dependencies: dict[str, CallSummary] = field(default_factory=dict)
    breaker: Literal["closed", "open"] | None = None
    """How a fault in which a breaker was open left it."""
    breaker_open_time_s: float | None = None
    breaker_close_time_s: float | None = None


@dataclass(frozen=True)
class TagSummary:
    scheduled: int
    outcomes: dict[str, int]
    latency_ms: Percentiles


@dataclass(frozen=True)
class StageSummary:
    runs: int
    statuses: dict[str, int]
    latency_ms: Percentiles
    left_running: int


@dataclass(frozen=True)
class Example:
    """One request that stands for `count` that went wrong in the same way."""

    count: int
    outcome: str
    kind: str | None
    stage: str | None
    request: int
    due_s: float
    faults: list[str]
    """The faults that were active while it was in flight."""
    message: str | None
    input: str | None
    expected: str | None
    got: str | None


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    fault: str | None = None
    """The fault that it is about, if it is about one."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    format: int
    name: str
    verdict: Verdict
    exit_code: int
    reasons: list[str]
    """Why it is not a pass; empty if it is."""
    proxy: TcpProxyKind
    nodes: list[Node] = field(default_factory=list)
    started_at: str
    duration_s: float
    warmup_s: float
    loop: Literal["open", "closed"]
    scheduled: int
    checked: int
    """How many answers met at least one check."""
    qps: float
    outcomes: dict[str, int]
    latency_ms: Percentiles
    own_delay_ms: Percentiles
    peak_memory_bytes: int | None
    memory_growth_bytes: int | None
    fallback_rate: float | None
    route_accuracy: float | None
    dependencies: dict[str, CallSummary]
    windows: dict[str, WindowSummary]
    tags: dict[str, TagSummary]
    http: ExchangeSummary | None
    expectations: list[Judged]
    stages: dict[str, StageSummary]
    events: dict[str, int]
    wrong_examples: list[Example]
    error_examples: list[Example]
    findings: list[Finding] = field(default_factory=list)
    outbound: list[Contact] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.to_builtins(self)
        return data

    def unsaved(self, error: OSError) -> "Summary":
        """A run whose reports are missing must not pass: nobody could see what it found."""
        reason = (
            f"{unwritable('the run folder', error)}, so the reports are missing. This is not the "
            "target's fault. Make room, and `stagestorm report` writes them."
        )
        told = replace(self, reasons=[*self.reasons, reason])
        if self.verdict is not Verdict.PASS:
            return told
        return replace(told, verdict=Verdict.INCONCLUSIVE, exit_code=int(ExitCode.INCONCLUSIVE))

    def save(self, folder: Path) -> None:
        write_whole(folder / SUMMARY, msgspec.json.format(msgspec.json.encode(self)) + b"\n")
