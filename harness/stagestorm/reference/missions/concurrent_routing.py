"""route-003: one router serves every request, and awaits a look-up in mid-decision."""

import asyncio
import itertools
import random
from collections.abc import Iterator
from typing import Any

from stageflow import Pipeline, StageContext

from stagestorm.reference.missions.variant import is_fragile
from stagestorm.reference.text import keywords
from stagestorm.stages import ExplainableRouter, RouteVote

_LOOK_UP_S = 0.04
_TEAMS = {"price": "billing", "warranty": "returns", "delivery": "shipping"}
_ROUTES = [f"{team}-{plan}" for team in _TEAMS.values() for plan in ("basic", "gold")]


def build(variant: str = "hardened") -> Pipeline:
    vote = _Forgetful().vote if is_fragile(variant) else _vote
    router = ExplainableRouter(vote, routes=_ROUTES, default="triage", policy="queues-v1")
    return Pipeline().with_stage("route", router)


async def _plan_of(customer: int) -> str:
    """Stands in for a call to a customer database."""
    await asyncio.sleep(_LOOK_UP_S)
    return "gold" if customer % 3 == 0 else "basic"


def _topics(ctx: StageContext) -> frozenset[str]:
    return keywords(ctx.snapshot.input_text or "").intersection(_TEAMS)


async def _vote(ctx: StageContext) -> list[RouteVote]:
    topics = _topics(ctx)
    plan = await _plan_of(ctx.snapshot.metadata["customer"])
    return [RouteVote(f"{_TEAMS[topic]}-{plan}", topic) for topic in topics]


class _Forgetful:
    """The flaw: it keeps the request's topics on itself, where the next request replaces them."""

    async def vote(self, ctx: StageContext) -> list[RouteVote]:
        self.topics = _topics(ctx)
        plan = await _plan_of(ctx.snapshot.metadata["customer"])
        return [RouteVote(f"{_TEAMS[topic]}-{plan}", topic) for topic in self.topics]


def cases(seed: int) -> Iterator[dict[str, Any]]:
    """Generated, each from another customer. Every third customer is on the gold plan."""
    draw = random.Random(seed)
    questions = (
        ("What is the price of order {}?", "billing"),
        ("Is order {} still under warranty?", "returns"),
        ("When is the delivery of order {}?", "shipping"),
    )
    for customer, plan in enumerate(itertools.cycle(("gold", "basic", "basic"))):
        question, team = draw.choice(questions)
        yield {
            "input": question.format(customer),
            "metadata": {"customer": customer},
            "expect": {"route.route": f"{team}-{plan}"},
        }
