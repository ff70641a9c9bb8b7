"""The report in headless Chromium."""

import asyncio

import pytest

from pages import HOSTILE, Report, browsing, painted
from recordings import fault, over_time, request
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.rows import CallRow, EventRow, ResourceRow, StageRow

pytestmark = pytest.mark.long

# For each chart, a colour that only its data is drawn in.
DATA_COLOURS = {
    "strip": "fault",
    "load": "green",
    "latency": "blue",
    "outcomes": "calm",
    **dict.fromkeys(("fallbacks", "refusals", "memory", "stages", "lag", "cpu"), "blue"),
    "breakers": "red",
    "against-load": "red",
}
POINT_AT_EVERY_CHART = """() => document.querySelectorAll(".u-over").forEach((plot) => {
    plot.scrollIntoView({ block: "center" });
    const { x, y, width, height } = plot.getBoundingClientRect();
    const middle = { clientX: x + width / 2, clientY: y + height / 2 };
    dispatchEvent(new PointerEvent("pointermove", middle));
})"""
WIDER_THAN_THE_WINDOW = "document.documentElement.scrollWidth > innerWidth"
NEEDS_SCROLLING = """() => [...document.querySelectorAll(":is(#expectations, #errors) .scroll")]
    .some((table) => table.scrollWidth > table.clientWidth)"""


@pytest.fixture
def eventful(tmp_path):
    """A run with something for every chart, and hostile text wherever a run can put any."""
    detail = dict.fromkeys(("kind", "stage", "message", "input", "expected", "got"), HOSTILE)
    bad = [request("wrong", **detail), request("error", **detail)]
    rows = over_time(lambda at_s: bad[int(at_s) % 2] if 4 <= at_s < 6 else request(), 10)
    events = [EventRow(4, FAULT_STARTED, HOSTILE), EventRow(6, FAULT_ENDED, HOSTILE)]
    events += [EventRow(4.5, "breaker.changed", HOSTILE, "open", 0)]
    events += [
        EventRow(5, kind, HOSTILE, HOSTILE, 0, 0) for kind in ("fallback.used", "route.decided")
    ]
    times_s = [tenth / 10 for tenth in range(100)]
    return Report(
        tmp_path,
        rows,
        faults=[fault(HOSTILE, 4, 2)],
        events=events,
        stages=[StageRow(0, HOSTILE, at_s, 3.0, "ok") for at_s in times_s],
        resources=[ResourceRow(at_s, HOSTILE, "actor", 10**8, 50.0, 2.0) for at_s in times_s],
        calls=[CallRow(5, HOSTILE, "GET", "/", 0, 429, 1.0)],
        outline={"routes": {"x" * 300: [0]}, "counted": (HOSTILE,)},
    )


def test_every_chart_is_drawn_in_light_and_dark_wide_and_narrow(eventful):
    async def look():
        async with browsing() as page:
            for scheme, width in [("light", 1200), ("dark", 360)]:
                await page.emulate_media(color_scheme=scheme)
                await page.set_viewport_size({"width": width, "height": 900})
                await page.goto(eventful.path.as_uri())
                for key, colour in DATA_COLOURS.items():
                    assert await painted(page, key, colour) > 10, (scheme, key)
                assert not await page.evaluate(WIDER_THAN_THE_WINDOW)
                assert not await page.evaluate(NEEDS_SCROLLING)
                assert await page.locator("img").count() == 0
                assert '</script><img src=x onerror="alert(1)">' in await page.inner_text("#wrong")

    asyncio.run(look())


def test_pointing_names_the_fault_and_zooming_moves_every_chart(eventful):
    async def look():
        async with browsing() as page:
            await page.goto(eventful.path.as_uri())
            box = await page.locator('[data-chart="load"] .u-over').bounding_box()

            async def point_at(share):
                await page.mouse.move(box["x"] + share * box["width"], box["y"] + 20, steps=3)
                return await page.inner_text(".tip")

            tip = await point_at(0.47)
            assert all(part in tip for part in ("4.5s to 5s", "</script><img", "offered", "100/s"))
            await point_at(0.41)
            await page.mouse.down()
            await point_at(0.59)
            await page.mouse.up()
            assert "4s to 4.5s" in await point_at(0.02)
            assert await painted(page, "outcomes", "calm") == 0
            await page.locator('[data-chart="load"] .u-over').dblclick()
            assert "0s to 0.5s" in await point_at(0.02)
            await page.get_by_role("button", name="goodput").click()
            assert await painted(page, "load", "green") == 0

    asyncio.run(look())


FLAPPING = {
    "seconds": 300,
    "faults": [fault(f"flap-{number}", number, 0.75) for number in range(200)],
    "events": [
        EventRow(number + step / 400, FAULT_ENDED if step % 2 else FAULT_STARTED, f"flap-{number}")
        for number in range(200)
        for step in range(300)
    ],
}
ODD_RUNS = {
    "no requests": ([], {}),
    "one request": ([request(latency_ms=0.0, lag_ms=0.0)], {"seconds": 0.05}),
    "all errors": ([request("error", kind="KeyError")] * 100, {}),
    "all timeouts": ([request("timeout", kind="deadline")] * 100, {}),
    "none sent": ([request("unsent", kind="cut_short")] * 100, {"signal": 2}),
    "closed loop": ([request()] * 100, {"outline": {"closed_loop": True, "remote": True}}),
    "a week": ([request()] * 100, {"seconds": 7 * 86400}),
    "flapping": ([request()] * 900, FLAPPING),
}


def test_odd_runs_draw_without_an_error(tmp_path):
    async def look():
        async with browsing() as page:
            for name, (rows, options) in ODD_RUNS.items():
                (folder := tmp_path / name).mkdir()
                report = Report(folder, rows, **options)
                assert len(report.html) < 2_000_000, name
                await page.goto(report.path.as_uri())
                assert await painted(page, "load", "green") > 0, name
                await page.evaluate(POINT_AT_EVERY_CHART)
                words = (await page.inner_text("body")).split()
                assert not {"NaN", "nan", "None", "undefined", "inf"} & set(words), name

    asyncio.run(look())
