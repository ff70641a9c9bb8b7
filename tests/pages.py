"""Reads a report's data, and opens pages in headless Chromium."""

import asyncio
import json
import re
import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright

from recordings import judged
from stagestorm.report.html import REPORT, write_report

HOSTILE = '</script><img src=x onerror="alert(1)"><!-- \u202e\x1b[2J'

_QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
_PAINTED = """(canvas) => {
    const [red, green, blue] = getComputedStyle(canvas).color.match(/\\d+/g).map(Number);
    // From a copy, as Chromium logs a warning when one canvas is read twice.
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let i = 0; i < data.length; i += 4)
        count += Math.hypot(data[i] - red, data[i + 1] - green, data[i + 2] - blue) < 16;
    return count;
}"""


class Report:
    def __init__(self, folder, rows, expect=(), **options):
        self.summary = judged(folder, rows, expect, **options)
        self.summary.save(folder)
        write_report(folder, self.summary)
        self.path = folder / REPORT
        self.html = self.path.read_text()
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', self.html)[1])
        self.timeline = self.data["timeline"]

    def section(self, name):
        """Its words, without the markup."""
        markup = re.search(rf'<section id="{name}">(.*?)</section>', self.html, re.S)[1]
        return " ".join(re.sub(r"<[^>]*>", " ", markup).split())


def chart(timeline, key):
    return next(chart for chart in timeline["charts"] if chart["key"] == key)


def series(chart):
    return {one["name"]: one["values"] for one in chart["series"]}


@asynccontextmanager
async def browsing(own_address="file://"):
    """Yields a page, and fails if it logs a problem or asks for anything from elsewhere."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    problems = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = await browser.new_page(viewport={"width": 1200, "height": 900})
        page.set_default_timeout(60_000)
        page.on("console", lambda said: problems.append(said.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("request", lambda r: r.url.startswith(own_address) or problems.append(r.url))
        yield page
        await browser.close()
    assert problems == []


async def painted(page, key, colour):
    """How many of a chart's pixels have one of the page's colours."""
    script = f"""() => {{
        const canvas = document.querySelector('[data-chart="{key}"] .plot canvas');
        canvas.style.color = "var(--{colour})";
        return ({_PAINTED})(canvas);
    }}"""
    return await page.evaluate(script)


async def until_painted(page, key, colour):
    """For the live page, which has a chart's canvas before its first bin is over and is drawn."""
    await page.wait_for_selector(f'[data-chart="{key}"] .plot canvas')
    async with asyncio.timeout(60):
        while await painted(page, key, colour) <= 10:
            await page.wait_for_timeout(100)
