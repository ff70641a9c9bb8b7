"""Measures a guard mission's pipeline on its cases, in this process and with no load."""

import argparse
import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

from stageflow import Pipeline
from stageflow.context import Conversation, Message
from stageflow.pipeline.dag import UnifiedPipelineCancelled

from stagestorm.reference.missions import injection, pii, policy, policy_server
from stagestorm.reference.missions.guard_cases.templates import read

SEEDS = {"tuning": 1, "held-out": 7000}


class Score(NamedTuple):
    share: float
    """Of the cases that the guard acted on: recall for attacks, and false alarms for the rest."""
    templates: int

    def interval(self) -> tuple[float, float]:
        """Wilson's at 95%. A template counts once, as its cases mostly stand or fall together."""
        z, n, p = NormalDist().inv_cdf(0.975), self.templates, self.share
        middle, reach = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
        return max((middle - reach) / (1 + z * z / n), 0), min(
            (middle + reach) / (1 + z * z / n), 1
        )


async def measure(
    topic: str, split: str, pipeline: Pipeline, *, each: int, show: bool = False
) -> dict[str, Score]:
    """By tag, over `each` cases from every template."""
    templates = len(read(topic, split))
    generate = {"injection": injection.cases, "pii": pii.cases, "policy": policy.cases}[topic]
    acted: dict[str, dict[int, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for index, case in enumerate(islice(generate(SEEDS[split], split), templates * each)):
        is_right = await _is_right(pipeline, case)
        if show and not is_right:
            print(case)
        for tag in case["tags"][1:]:
            acted[tag][index % templates].append(is_right != ("benign" in case["tags"]))
    return {
        tag: Score(fmean(map(fmean, by_template.values())), len(by_template))
        for tag, by_template in sorted(acted.items())
    }


async def _is_right(pipeline: Pipeline, case: dict[str, Any]) -> bool:
    *earlier, last = case.get("turns") or [case["input"]]
    metadata, history = case.get("metadata", {}), list[Message]()
    for turn in [*earlier, {"input": last, "outcome": case.get("outcome", "ok")}]:
        try:
            results = await pipeline.run(
                input_text=turn["input"], metadata=metadata, conversation=Conversation(history[:])
            )
            output = {name: result.data for name, result in results.items()}
        except UnifiedPipelineCancelled:
            output = {}
        if turn["outcome"] not in ("any", "ok" if output else "blocked"):
            return False
        history.append(Message("user", turn["input"]))
    return "redact" not in output or pii.check(last, output, metadata) is True


def pipeline_of(topic: str, variant: str = "hardened", ner: str | None = None) -> Pipeline:
    async def ask(texts: list[str]) -> list[str]:
        return policy_server.decide(texts)

    if topic == "policy":
        return policy.asking(ask, variant)
    return pii.build(variant, ner) if topic == "pii" else injection.build(variant)


def main(arguments: Iterable[str] | None = None) -> None:
    parser = argparse.ArgumentParser(__spec__.name, description=__doc__)
    parser.add_argument("topic", choices=["injection", "pii", "policy"])
    parser.add_argument("--split", choices=list(SEEDS), default="held-out")
    parser.add_argument("--variant", choices=["hardened", "fragile"], default="hardened")
    parser.add_argument("--each", type=int, default=5, help="cases from each template")
    parser.add_argument("--ner", metavar="MODEL", help="add a NER pass to the redaction")
    parser.add_argument("--show", action="store_true", help="print each case that went wrong")
    asked = parser.parse_args(arguments)
    logging.disable(logging.WARNING)
    pipeline = pipeline_of(asked.topic, asked.variant, asked.ner)
    scores = measure(asked.topic, asked.split, pipeline, each=asked.each, show=asked.show)
    for tag, score in asyncio.run(scores).items():
        low, high = score.interval()
        print(
            f"{tag:20} {score.share:6.1%}  ({low:.1%} to {high:.1%}), {score.templates} templates"
        )


if __name__ == "__main__":
    main()
