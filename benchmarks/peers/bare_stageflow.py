"""The pipeline in a loop on one core, with no harness. It prints its count whenever it is asked."""

import asyncio
import gc
import json
import sys

import uvloop

from benchmarks.targets import QUESTION, six_stages


async def main() -> None:
    """Each line of input is how many runs to keep going at once from then on."""
    pipeline, done, wanted = six_stages(), 0, 0
    runners: dict[int, asyncio.Task[None]] = {}

    async def keep_running(number: int) -> None:
        nonlocal done
        while number < wanted:
            await pipeline.run(input_text=QUESTION)
            done += 1
        del runners[number]

    gc.freeze()
    async with asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(sys.stdin.readline):
            wanted = int(line)
            for number in set(range(wanted)) - runners.keys():
                runners[number] = tasks.create_task(keep_running(number))
            print(json.dumps({"done": done}), flush=True)
        wanted = 0


if __name__ == "__main__":
    uvloop.run(main())
