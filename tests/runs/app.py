"""A user's code, copied beside the plans of these tests. It knows nothing of Stagestorm."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import sys
import threading
import time
from pathlib import Path

import aiohttp
from stageflow import Pipeline, StageOutput


async def echo(text):
    return text


async def freezes_once(number):
    with Path("arrivals").open("a") as file:  # noqa: ASYNC230
        file.write(f"{number}\n")
    if number == "100":
        time.sleep(2)  # noqa: ASYNC251
    return number


async def holds_the_loop_for_ever(_):
    time.sleep(3600)  # noqa: ASYNC251


async def fails(_):
    raise ConnectionError("no database")


async def wrong_on_sevens(number):
    if number == "0":
        print("printed with", os.environ["API_KEY"], "at home in", os.environ["HOME"])
        print("complained", file=sys.stderr)
        logging.warning("logged")
        os.system("echo from a child")  # noqa: ASYNC221
    return {"number": "seven" if int(number) % 7 == 0 else number}


def note_the_start():
    with Path("started").open("a") as file:
        file.write("once\n")


def wrong_share(rows):
    return (rows["outcome"] == "wrong").mean()


async def calls_its_dependency(_):
    async with aiohttp.request("GET", os.environ["WEB_URL"]) as response:
        return response.status


async def _hang(_):
    await asyncio.sleep(3600)


async def _refuse(_):
    return StageOutput.cancel("not today")


never_answers = Pipeline().with_stage("think", _hang, "work")
blocks_everything = Pipeline().with_stage("guard", _refuse, "guard")


def does_not_build():
    raise RuntimeError("the model file is missing")


async def takes_a_tenth(_):
    await asyncio.sleep(0.1)


def token_count(_, metadata):
    return metadata["input_tokens"]


def numbered():
    for number in range(1_000_000):
        yield {"input": f"{number}", "tags": ["odd"] * (number % 2), "expect": {"$": number * 10}}


async def forks_and_exits_at_fifty(number):
    if number == "50" and not os.fork():
        Path("orphan").write_text(str(os.getpid()))  # noqa: ASYNC240
        time.sleep(60)  # noqa: ASYNC251
    if number == "50":
        time.sleep(0.2)  # noqa: ASYNC251
        os._exit(1)
    return number


def costly_check(_input, _output):
    until_s = time.thread_time() + 0.02
    while time.thread_time() < until_s:
        pass
    return True


async def describes_its_process(_):
    return {
        "loop": type(asyncio.get_running_loop()).__module__.partition(".")[0],
        "leads_a_session": os.getsid(0) == os.getpid(),
        "own_heap_is_collected": any(found is _INDEX for found in gc.get_objects()),
    }


_INDEX = [[]]


async def lists_models(_):
    async with aiohttp.request("GET", os.environ["OPENAI_BASE_URL"] + "/models") as response:
        return response.status


async def segfaults_at_fifty(number):
    return ctypes.string_at(0) if number == "50" else number


async def misbehaves(number):
    if number == "10":
        return "x" * 100_000_000
    if number == "20":
        return {"lock": threading.Lock(), "generator": (n for n in ()), "bytes": b"\xff"}
    while number == "30":
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
    if 40 <= int(number) < 100:
        print(("flood " * 1000 + "\n") * 500)
    return number


def is_short_text(_input, output):
    return isinstance(output, str) and len(output) < 10


async def tells_its_process(_):
    return os.getpid()
