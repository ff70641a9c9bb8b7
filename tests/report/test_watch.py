"""`--watch`: its server, its tally, and its page in headless Chromium."""

import asyncio
import json
import pickle
import re
import shlex
import time
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import numpy as np
import pytest

from command import Command, start
from pages import HOSTILE, Report, browsing, chart, painted, series, until_painted
from recordings import fault, request
from stagestorm.plan.schedule import Schedule, Segment
from stagestorm.record.events import FAULT_STARTED
from stagestorm.record.manifest import Manifest, Outline, Window
from stagestorm.record.rows import EventRow, StageRow
from stagestorm.report.progress import LiveTotals
from stagestorm.report.watch import LiveCharts, watching

OUTLINE = Outline(HOSTILE, 1000, 5, (Window("all", "phase", 0, 600), fault("outage", 4, 2)))
WRONG = request("wrong", kind="check:$", got=HOSTILE)._replace(due_s=4.5)


def going_for(elapsed_s):
    live = LiveTotals(OUTLINE, Schedule((Segment(0, 600, 10, 10),)))
    live.origin_at = time.monotonic() - elapsed_s
    return live


def play(watch):
    """Ten seconds of a run, in which a fault began and an answer was wrong."""
    live = going_for(10)
    for sink in (live, watch.begin(Manifest(plan=OUTLINE), live)):
        at = live.origin_at + 4
        sink.events([EventRow(at, FAULT_STARTED, "outage")])
        sink.events([EventRow(at - 3, "breaker.changed", "db", "open", 0)])
        sink.events([EventRow(at - 1.9, "fallback.used", "fetch", "cache", 0, 0)])
        sink.stages([StageRow(0, "fetch", at + 0.1, 3.0, "ok")])
        sink.requests([*(request()._replace(due_s=i / 10) for i in range(90)), WRONG])


def saved(folder, rows):
    folder.mkdir()
    Report(folder, rows)
    return folder


@asynccontextmanager
async def served(plans=1):
    said = []
    async with watching(said.append, plans) as watch:
        yield (
            watch,
            re.fullmatch(r"Watch it at (http://127\.0\.0\.1:\d+/[0-9a-f]{32})/", said[0])[1],
        )


async def snapshots(session, address):
    async with session.get(f"{address}/events") as stream:
        async for line in stream.content:
            if line.strip():
                yield json.loads(line.removeprefix(b"data: "))


def test_it_answers_only_to_its_own_name_and_serves_no_files():
    async def ask():
        async with served() as (_, address), aiohttp.ClientSession() as session:

            async def status(path, host="localhost:1"):
                async with session.get(address + path, headers={"Host": host}) as response:
                    return response.status

            assert [await status("/", host) for host in ("127.0.0.1", "LOCALHOST:80")] == [200] * 2
            for host in ("other.example", "localhost.example", "127.0.0.1.example:80"):
                assert {await status(path, host) for path in ("/", "/events", "/report/1")} == {403}
            assert {await status(path) for path in ("/report/0", "/report/1", "/run.json")} == {404}

    asyncio.run(ask())


def test_nothing_is_served_without_the_random_path(tmp_path):
    async def ask():
        async with served() as (watch, address), served() as (_, other):
            await watch.finish(saved(tmp_path / "a", [WRONG]))
            origin, others_path = address.rpartition("/")[0], other.rpartition("/")[2]
            for root, wanted in {address: 200, origin: 404, f"{origin}/{others_path}": 404}.items():
                for path in ("/", "/report/1", "/events"):
                    async with aiohttp.request("GET", root + path) as response:
                        assert response.status == wanted

    asyncio.run(ask())


def test_a_page_follows_the_run_and_ends_on_the_worst_report(tmp_path):
    async def follow(address, seen):
        async with aiohttp.ClientSession() as session:
            async for snapshot in snapshots(session, address):
                seen.put_nowait(snapshot)
            async with session.get(f"{address}/{snapshot['report']}") as response:
                return await response.read()

    async def watch_three():
        async with served() as (watch, address):
            play(watch)
            page = asyncio.create_task(follow(address, seen := asyncio.Queue()))
            first = await seen.get()
            for name, rows in {"a": [request()], "b": [WRONG], "c": [request()]}.items():
                await watch.finish(saved(tmp_path / name, rows))
        return first, await page

    first, report = asyncio.run(watch_three())
    assert sum(series(chart(first["timeline"], "outcomes"))["ok"]) == 90
    assert first["timeline"]["faults"][0]["spans"][0][0] == 4
    [breaker] = chart(first["timeline"], "breakers")["lanes"]
    assert (breaker["name"], breaker["spans"][0][0]) == ("db in actor-0", 1)
    assert series(chart(first["timeline"], "fallbacks"))["fetch → cache"][4] == 2
    assert series(chart(first["timeline"], "stages"))["fetch"][8] == 3
    assert "<dd>outage</dd>" in first["examples"]
    assert "<img" not in first["status"] + first["examples"]
    assert report == (tmp_path / "b" / "report.html").read_bytes()


@pytest.mark.parametrize("plans", [1, 2], ids=["none was saved", "a plan did not run"])
def test_a_missing_report_ends_the_page_with_a_word_and_not_on_a_pass(tmp_path, plans):
    async def follow():
        async with aiohttp.ClientSession() as session:
            async with served(plans) as (watch, address):
                await anext(stream := snapshots(session, address))
                await watch.finish(
                    saved(tmp_path / "a", [request()] * 300) if plans > 1 else tmp_path
                )
            return [snapshot async for snapshot in stream][-1]

    last = asyncio.run(follow())
    assert last["over"]
    assert "A report is missing" in last["status"]
    assert ("verdict pass" in last["status"]) == (plans > 1)


def test_hours_take_no_more_room_than_minutes_and_lose_no_request():
    charts, sizes = LiveCharts(OUTLINE, live := going_for(0)), []
    latencies_ms = np.random.default_rng(0).lognormal(4, 1, 400).tolist()
    for minute in (1, 30, 300, 600):
        live.origin_at = time.monotonic() - 60 * minute - 1000 * (minute > 1)
        charts.requests([request(latency_ms=ms)._replace(due_s=50 * minute) for ms in latencies_ms])
        sizes.append(len(pickle.dumps(charts._totals)))
    timeline = msgspec.to_builtins(charts.timeline())
    assert max(sizes) < 1.01 * sizes[0]
    assert sum(series(chart(timeline, "outcomes"))["ok"]) == 1600
    drawn = {
        p: [v for v in line if v][-1] for p, line in series(chart(timeline, "latency")).items()
    }
    exact = np.percentile(latencies_ms, [50, 95, 99], method="inverted_cdf")
    assert list(drawn.values()) == pytest.approx(exact, rel=0.011)


def test_offered_load_is_the_schedules_while_no_request_ends():
    charts = LiveCharts(OUTLINE, live := going_for(3))
    charts.resources([])
    live.origin_at -= 5
    load = series(chart(msgspec.to_builtins(charts.timeline()), "load"))
    assert (set(load["offered"]) - {None}, set(load["goodput"])) == ({10}, {0})


@pytest.mark.long
def test_a_page_opened_in_the_first_bin_draws_it_once_it_is_over():
    class Paused(LiveTotals):
        elapsed_s = 0.4

    async def look():
        async with browsing("http://127.0.0.1:") as page, served() as (watch, address):
            live = Paused(OUTLINE, None)
            watch.begin(Manifest(plan=OUTLINE), live).requests([request()._replace(due_s=0.1)])
            await page.goto(address)
            await page.wait_for_selector('[data-chart="outcomes"] .plot canvas')
            assert await painted(page, "outcomes", "calm") == 0
            live.elapsed_s = 0.6
            await until_painted(page, "outcomes", "calm")

    asyncio.run(look())


@pytest.mark.long
def test_the_live_page_draws_and_then_becomes_the_report(tmp_path):
    async def look():
        async with browsing("http://127.0.0.1:") as page:
            async with served() as (watch, address):
                await page.goto(address)
                await page.wait_for_selector("h1:has-text('starting')")
                play(watch)
                await page.wait_for_selector("#wrong:has-text('</script><img')")
                assert await painted(page, "load", "green") > 10
                assert await painted(page, "breakers", "red") > 10
                assert await painted(page, "fallbacks", "blue") > 10
                assert await page.locator("img").count() == 0
                await watch.finish(saved(tmp_path / "run", [WRONG]))
            await page.wait_for_selector("h1 .verdict.fail")

    asyncio.run(look())


@pytest.mark.long
def test_a_real_run_is_watched_to_its_report_whose_command_repeats_it(tmp_path):
    (tmp_path / "users.py").write_text(
        "from locust import HttpUser, constant, task\n"
        "class Reader(HttpUser):\n"
        "    wait_time = constant(0.05)\n"
        "    tasks = [lambda user: user.client.get('/')]\n"
    )
    plan = """
    services:
      web: {command: "{python} -m http.server {port} --bind 127.0.0.1 --directory {dir}", ready: /}
    load: {locustfile: users.py, users: 3, service: web, duration: 10m}
    expect: [wrong == 0]
    """

    async def look():
        async with browsing("http://127.0.0.1:") as page:
            running = start(tmp_path, plan, "--watch", "--set", "seed=41")
            try:
                address = running.until(lambda: re.search(r"Watch it at (\S+)", running.stderr))[1]
                await page.goto(address)
                await until_painted(page, "outcomes", "calm")
            finally:
                running.process.terminate()
                await asyncio.to_thread(running.finish)
            await page.wait_for_url("**/report/1", wait_until="load")
            assert await page.locator("h1 .verdict.inconclusive").count() == 1
            assert await painted(page, "load", "green") > 10
            return await page.inner_text("#command")

    program, *words = shlex.split(asyncio.run(look()))
    assert (program, words) == ("stagestorm", ["run", "plan.yaml", "--set", "seed=41"])
    again = Command(tmp_path, *words, "--set", "load.duration=1s", "--out", "again").finish()
    assert json.loads((tmp_path / "again" / "run.json").read_text())["plan"]["seed"] == 41
    assert "Report: again/report.html" in again.stdout
