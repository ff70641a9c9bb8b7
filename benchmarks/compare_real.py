"""Real repeated runs for `benchmarks.compare`: six of one pipeline, and three 20% slower."""

import asyncio
import random
from pathlib import Path
from typing import Any

from stageflow import Pipeline, StageKind, StageOutput

MEDIANS_MS = {"guard": 0.0, "retrieve": 15.0, "answer": 40.0}
# In turns, so that a drift of the machine falls on all three groups.
ORDER = [(group, turn) for turn in range(3) for group in ("equal-a", "equal-b", "slower")]


def pipeline(slowdown: float) -> Pipeline:
    def sleeping(median_ms: float) -> Any:
        async def stage(ctx: Any) -> StageOutput:
            await asyncio.sleep(slowdown * median_ms / 1000 * random.lognormvariate(0, 0.4))
            return StageOutput.ok(text="pong")

        return stage

    built, before = Pipeline(), tuple[str, ...]()
    for name, median_ms in MEDIANS_MS.items():
        built = built.with_stage(
            name, sleeping(median_ms), StageKind.TRANSFORM, dependencies=before
        )
        before = (name,)
    return built


def plan(seed: int, slowdown: float) -> dict[str, Any]:
    return {
        "name": "repeats",
        "seed": seed,
        "target": {"pipeline": f"{__file__}:pipeline", "args": {"slowdown": slowdown}, "actors": 1},
        "cases": [{"input": "ping", "expect": {"answer.text": "pong"}}],
        "load": {
            "phases": [
                {"name": "calm", "rate": "60/s", "duration": "4s"},
                {"name": "busy", "rate": "120/s", "duration": "8s"},
            ]
        },
        "faults": [
            {
                "name": "flaky",
                "type": "stage_error",
                "stage": "retrieve",
                "share": "30%",
                "start": "6s",
                "duration": "2s",
            }
        ],
    }


def make_runs(folder: Path) -> None:
    """Those that the folder does not hold yet."""
    import stagestorm

    for seed, (group, turn) in enumerate(ORDER):
        if not (out := folder / group / str(turn)).exists():
            stagestorm.run(plan(seed, 1.2 if group == "slower" else 1.0), out=out)
