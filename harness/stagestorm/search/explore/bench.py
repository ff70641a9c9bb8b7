"""Runs candidates as real trials."""

import asyncio
import math

from msgspec.structs import replace

from stagestorm.search.explore.model import Candidate, Observation, Terms
from stagestorm.search.explore.observe import observe
from stagestorm.search.explore.shape import Pace, Shape, shape_of
from stagestorm.search.explore.terms import rules_of
from stagestorm.search.trials import Trials


class Bench:
    """The healthy run at the usual load must come first: it sets the pace of the others."""

    def __init__(self, trials: Trials, terms: Terms) -> None:
        self.rules = rules_of(trials.base)
        self._trials, self._terms = trials, terms
        self._pace, self._paced_at = Pace(), math.inf
        self._settled = False
        self._healthy: Observation | None = None

    def shape(self, candidate: Candidate) -> Shape:
        return shape_of(candidate, self._pace, self._trials.base, self.rules)

    async def observe(self, candidate: Candidate) -> Observation:
        """Raises what `Trials.run` does."""
        plan, left_s = self._trials.base.plan, self._trials.left_s
        shape = self.shape(candidate)
        changes = {**shape.changes, "target.record_parts": bool(plan.target.pipeline)}
        label = "-and-".join(fault["name"] for fault in shape.faults) or "healthy"
        trial = await self._trials.run(label, changes)
        seen = await asyncio.to_thread(
            observe,
            trial.recording(),
            trial.summary,
            candidate.faults,
            plan,
            self._healthy,
            self._terms.recovery_s,
        )
        self._settled |= bool(candidate.faults)
        if not self._settled and candidate.load <= self._paced_at:
            self._pace, self._paced_at, self._healthy = Pace.of(seen), candidate.load, seen
        return replace(seen, number=trial.number, took_s=round(left_s - self._trials.left_s, 3))
