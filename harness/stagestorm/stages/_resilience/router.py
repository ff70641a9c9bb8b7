"""Chooses a route, and leaves a record of why."""

import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterable
from copy import deepcopy
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from stageflow import StageCancellationRequested, StageContext, StageKind, StageOutput, StageStatus

from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import describe, require
from stagestorm.stages.events import ROUTE_DECIDED


@dataclass(frozen=True)
class RouteVote:
    """A reason to take a route, and how strong it is, from 0 to 1."""

    route: str
    reason_code: str
    score: float = 1.0

    def __post_init__(self) -> None:
        require(_is_name(self.route), "route", self.route, "a name")
        require(_is_name(self.reason_code), "reason_code", self.reason_code, "a name")
        require(0 <= self.score <= 1, "score", self.score, "from 0 to 1")


_Votes = Iterable[RouteVote] | Awaitable[Iterable[RouteVote]] | AsyncGenerator[RouteVote, None]


class ExplainableRouter:
    """Takes the route with the strongest vote, or `default` if it is not confident of any.

        def vote(ctx):
            if "refund" in ctx.snapshot.input_text:
                yield RouteVote("returns", "mentions_refund", 0.9)

        router = ExplainableRouter(vote, routes=["returns"], default="triage", policy="desk-v3")
        pipeline = Pipeline().with_stage("route", router)

    Its output has `route`, `reason_code`, `confidence`, `policy` and `audit`. A route's score is
    that of its strongest vote. The confidence is the best score times its share of all routes'
    scores, so a tie between two halves it. The router keeps nothing between runs.

    Args:
        vote: A function of the context, async or not, that returns or yields votes.
        routes: The routes that a vote may choose. A vote for any other is recorded and ignored.
        default: The route taken with the reason `no_match`, `not_allowed` or `low_confidence`.
        policy: The name and version of the rules, for the record.
        min_confidence: The least confidence on which to follow a vote.
        guard: A stage that must have passed the input. If it has not, the router fails.
        audit: Stores each record, and may be async. If it raises, the router fails.
    """

    name = "explainable_router"
    kind = StageKind.ROUTE

    def __init__(
        self,
        vote: Callable[[StageContext], _Votes],
        *,
        routes: Collection[str],
        default: str,
        policy: str,
        min_confidence: float = 0.6,
        guard: str | None = None,
        audit: Callable[[dict[str, Any]], object] | None = None,
    ) -> None:
        require(callable(vote), "vote", vote, "a function of the context")
        is_list = isinstance(routes, Collection) and not isinstance(routes, str)
        are_names = is_list and bool(routes) and all(map(_is_name, routes))
        require(are_names, "routes", routes, "a list of names")
        require(_is_name(default), "default", default, "a name")
        require(_is_name(policy), "policy", policy, "a name")
        require(0 <= min_confidence <= 1, "min_confidence", min_confidence, "from 0 to 1")
        require(guard is None or _is_name(guard), "guard", guard, "a stage's name, or None")
        require(audit is None or callable(audit), "audit", audit, "a function, or None")
        self._vote = vote
        self._routes = frozenset({*routes, default})
        self._default = default
        self._policy = policy
        self._min_confidence = min_confidence
        self._guard = guard
        self._audit = audit

    async def execute(self, ctx: StageContext) -> StageOutput:
        if self._guard is not None and not _has_passed(ctx, self._guard):
            return failure(
                f"The stage {self._guard} has not passed this input.",
                code="route_unguarded",
                hint=f"Make {ctx.stage_name} depend on {self._guard}, and let nothing skip that.",
                guard=self._guard,
            )
        votes = await self._votes(ctx)
        decision = {**self._decide(votes), "policy": self._policy}
        record = _record(ctx, decision, votes)
        try:
            stored = None if self._audit is None else self._audit(deepcopy(record))
            if inspect.isawaitable(stored):
                await stored
        except StageCancellationRequested:
            raise
        except Exception as error:
            return failure(
                f"The decision could not be recorded: {describe(error)}",
                code="audit_failed",
                hint="Restore the audit store. No route is taken without its record.",
                audit=record,
            )
        ctx.try_emit_event(ROUTE_DECIDED, {"stage": ctx.stage_name, **decision})
        return StageOutput.ok({**decision, "audit": record})

    async def _votes(self, ctx: StageContext) -> list[RouteVote]:
        given: Any = self._vote(ctx)
        if inspect.isawaitable(given):
            given = await given
        if inspect.isasyncgen(given):
            given = [vote async for vote in given]
        votes: list[Any] = list(given) if isinstance(given, Iterable) else [None]
        if not all(isinstance(vote, RouteVote) for vote in votes):
            raise TypeError(f"`vote` must return or yield RouteVotes, got {given!r}.")
        return votes

    def _decide(self, votes: list[RouteVote]) -> dict[str, Any]:
        votes = [vote for vote in votes if vote.score > 0]
        allowed = [vote for vote in votes if vote.route in self._routes]
        if not allowed:
            reason = "not_allowed" if votes else "no_match"
            return {"route": self._default, "reason_code": reason, "confidence": 0.0}
        best = max(allowed, key=lambda vote: vote.score)
        scores = {vote.route: vote.score for vote in sorted(allowed, key=lambda vote: vote.score)}
        confidence = float(best.score * (best.score / sum(scores.values())))
        route, reason = best.route, best.reason_code
        if confidence < self._min_confidence:
            route, reason = self._default, "low_confidence"
        return {"route": route, "reason_code": reason, "confidence": confidence}


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _has_passed(ctx: StageContext, guard: str) -> bool:
    output = ctx.inputs.prior_outputs.get(guard)
    return output is not None and output.status is StageStatus.OK


def _record(ctx: StageContext, decision: dict[str, Any], votes: list[RouteVote]) -> dict[str, Any]:
    """It holds a digest of the input, since audit records outlive the right to keep its text."""
    text = (ctx.snapshot.input_text or "").encode(errors="surrogatepass")
    return {
        **decision,
        "votes": [{**asdict(vote), "score": float(vote.score)} for vote in votes],
        "input_sha256": sha256(text).hexdigest(),
        "stage": ctx.stage_name,
        "pipeline_run_id": str(ctx.pipeline_run_id) if ctx.pipeline_run_id else None,
        "request_id": str(ctx.request_id) if ctx.request_id else None,
        "decided_at": datetime.now(UTC).isoformat(),
    }
