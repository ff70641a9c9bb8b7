"""Serves a live report on loopback while plans run.

The page shows inputs and answers, so its path is random and other users cannot guess it.
"""

import asyncio
import json
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from aiohttp import web
from aiohttp.typedefs import Handler

from stagestorm.hosts import LOOPBACK
from stagestorm.judge.breakdown import CONFIRMING_S
from stagestorm.judge.summary import SUMMARY, RequestExample
from stagestorm.outcomes import GOOD, Outcome, Verdict
from stagestorm.record.manifest import Manifest, Outline
from stagestorm.record.rows import Detail, RequestRow, ResourceRow, Sink
from stagestorm.record.tables import TABLES
from stagestorm.report.html import REPORT
from stagestorm.report.html.bins import Bins, BucketedLatencies, one_label
from stagestorm.report.html.charts import TimelineCharts, timeline
from stagestorm.report.html.page import as_json, render, render_page
from stagestorm.report.html.totals import COLUMNS, BinnedTotals
from stagestorm.report.progress import LiveTotals

_BINS = 400
_FIRST_WIDTH_S = 0.5
_MAX_GROUPS = 200
_MAX_EXAMPLES = 10

# Any port is accepted, as a tunnel may change it. Any other host name may be DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(?i)(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_EVERY_S = 1.0
# Snapshots are made on the loop that plays the faults, so a large one is made less often.
_MAX_SHARE_OF_CPU = 0.02
_HANDOVER_S = 5.0
_WORST_FIRST = (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS)


class LiveCharts(Sink):
    """Adds up a run in progress for the live page. Its size is bounded, however long the run."""

    def __init__(self, outline: Outline, live: LiveTotals) -> None:
        self.outline, self.live = outline, live
        self._totals = BinnedTotals(
            Bins(_FIRST_WIDTH_S, _BINS * _FIRST_WIDTH_S), BucketedLatencies(_BINS)
        )
        self.checked = 0
        self._groups: dict[tuple[Outcome, str | None, str | None], list[Any]] = {}
        """For each kind of failure, its first request and its count."""

    def requests(self, rows: Sequence[RequestRow]) -> None:
        statuses = [row.exchange and row.exchange.status for row in rows]
        self.add("requests", rows, status=statuses)
        for row in rows:
            self.checked += row.checked
            if row.outcome not in GOOD:
                detail = row.detail or Detail()
                if group := self._groups.get(key := (row.outcome, detail.kind, detail.stage)):
                    group[1] += 1
                elif len(self._groups) < _MAX_GROUPS:
                    self._groups[key] = [row, 1]

    def resources(self, rows: Sequence[ResourceRow]) -> None:
        """These rows come four times a second even if no request ends, so sample the rate here."""
        self.add("resources", rows)
        if (per_s := self.live.offered_per_s) is not None:
            now = self._totals.bins.of(np.array([self.live.elapsed_s]))
            self._totals.planned_per_s.add(one_label("planned", 1), now, np.array([per_s]))

    def timeline(self) -> TimelineCharts:
        return timeline(self._caught_up(), self.outline, self.live.elapsed_s)

    def examples(self, *, wrong: bool) -> list[RequestExample]:
        """The commonest groups of wrong answers or, without `wrong`, of requests with no answer."""
        groups = [g for key, g in self._groups.items() if (key[0] == Outcome.WRONG) == wrong]
        groups.sort(key=lambda group: -group[1])
        return [self._example(row, count) for row, count in groups[:_MAX_EXAMPLES]]

    def _example(self, row: RequestRow, count: int) -> RequestExample:
        ended_s = row.due_s + (row.latency_ms or 0) / 1000 + CONFIRMING_S
        faults = [
            name
            for name, history in self._totals.faults.items()
            if any(to_s >= row.due_s for _, to_s, _ in history.spans(ended_s))
        ]
        detail = (row.detail or Detail())._asdict()
        del detail["got_empty"]
        return RequestExample(
            count=count,
            outcome=str(row.outcome),
            request=row.id,
            due_s=row.due_s,
            faults=faults,
            **detail,
        )

    def add(self, table: str, rows: Sequence[Any], **given: list[Any]) -> None:
        if not rows:
            return
        columns = {}
        for name in COLUMNS[table]:
            values = given.get(name) or list(map(attrgetter(name), rows))
            columns[name] = pa.array(values, TABLES[table].field(name).type)
        if "at_s" in columns:
            columns["at_s"] = pc.subtract(columns["at_s"], self.live.origin_at or 0.0)
        getattr(self._caught_up(), table)(pa.RecordBatch.from_pydict(columns))

    def _caught_up(self) -> BinnedTotals:
        while self.live.elapsed_s + self._totals.bins.width_s >= self._totals.bins.end_s:
            self._totals.widen()
        return self._totals


@dataclass(frozen=True)
class _FinishedRun:
    name: str
    verdict: Verdict
    report: Path | None

    @classmethod
    def of(cls, folder: Path) -> Self:
        """A run that filled the disk may have no reports."""
        with suppress(OSError):
            summary = json.loads((folder / SUMMARY).read_bytes())
            if (folder / REPORT).is_file():
                return cls(summary["name"], Verdict(summary["verdict"]), folder / REPORT)
        return cls(folder.name, Verdict.INCONCLUSIVE, None)


class WatchServer:
    """Streams snapshots to each open page from `events`. The last one redirects it to a report."""

    def __init__(self, plans: int) -> None:
        self._plans = plans
        self._current: LiveCharts | None = None
        self._finished: list[_FinishedRun] = []
        self._over = asyncio.Event()
        self._pages = 0
        """The pages that are receiving snapshots or fetching the final report."""
        self._handed_over = asyncio.Event()
        self._snapshot, self._fresh_until = b"", 0.0

    def begin(self, manifest: Manifest, live: LiveTotals) -> Sink:
        """Call it just before a run's load starts. Returns the sink for its rows."""
        self._current, self._fresh_until = LiveCharts(manifest.plan, live), 0.0
        return self._current

    async def finish(self, folder: Path) -> None:
        """Call it once the run is judged and its report is saved."""
        self._finished.append(await asyncio.to_thread(_FinishedRun.of, folder))
        self._current, self._fresh_until = None, 0.0

    async def _close(self) -> None:
        """Waits a moment for the open pages to fetch the final report, if there are any."""
        self._current, self._fresh_until = None, 0.0
        self._over.set()
        if self._pages and self._final_report():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._handed_over.wait(), _HANDOVER_S)

    def _application(self, root: str) -> web.Application:
        middlewares = [_require_loopback_host, web.normalize_path_middleware()]
        application = web.Application(middlewares=middlewares)
        application.router.add_get("/", _ask_for_the_path)
        application.router.add_get(root, self._page)
        application.router.add_get(f"{root}events", self._events, allow_head=False)
        application.router.add_get(root + "report/{number:[1-9][0-9]{0,5}}", self._report)
        return application

    async def _page(self, _: web.Request) -> web.Response:
        page = render_page("live.html.jinja", "live.js", connect="'self'")
        return web.Response(text=page, content_type="text/html", headers=_HEADERS)

    async def _events(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={**_HEADERS, "Content-Type": "text/event-stream"})
        self._pages += 1
        try:
            await response.prepare(request)
            while True:
                over, sent = self._over.is_set(), self._latest()
                await response.write(sent)
                if over:
                    return response
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._over.wait(), _EVERY_S)
        except ConnectionError:
            self._page_left()
            return response

    async def _report(self, request: web.Request) -> web.StreamResponse:
        page = None
        with suppress(IndexError, OSError):
            if path := self._finished[int(request.match_info["number"]) - 1].report:
                page = await asyncio.to_thread(path.read_bytes)
        if page is None:
            raise web.HTTPNotFound(text="There is no such report.")
        response = web.Response(body=page, content_type="text/html", headers=_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
        if self._over.is_set():
            self._page_left()
        return response

    def _page_left(self) -> None:
        self._pages -= 1
        if self._over.is_set() and self._pages <= 0:
            self._handed_over.set()

    def _latest(self) -> bytes:
        """All pages share one snapshot. None is made while no page is open."""
        if (began := time.monotonic()) >= self._fresh_until:
            worked = time.thread_time()
            self._snapshot = f"data: {as_json(self._state())}\n\n".encode()
            worked = time.thread_time() - worked
            self._fresh_until = began + max(0.9 * _EVERY_S, worked / _MAX_SHARE_OF_CPU)
        return self._snapshot

    def _final_report(self) -> str | None:
        """The worst run's report. A pass must not hide a failure or a plan that did not run."""
        if not (ranks := [_WORST_FIRST.index(finished.verdict) for finished in self._finished]):
            return None
        worst = ranks.index(min(ranks))
        if self._finished[worst].verdict is Verdict.PASS and len(ranks) < self._plans:
            return None
        return f"report/{worst + 1}" if self._finished[worst].report else None

    def _state(self) -> dict[str, object]:
        over, run = self._over.is_set(), self._current
        if over and (report := self._final_report()):
            return {"over": True, "report": report}
        wrong, errors = (run.examples(wrong=kind) if run else [] for kind in (True, False))
        return {
            "over": over,
            "title": f"Running: {run.outline.name}" if run else "Stagestorm",
            "status": render("status.html.jinja", run=run, finished=self._finished, over=over),
            "examples": render("examples.html.jinja", wrong=wrong, errors=errors),
            "timeline": run.timeline() if run else None,
        }


async def _ask_for_the_path(_: web.Request) -> web.Response:
    raise web.HTTPNotFound(text="Open the whole address that the run printed, with its path.")


@web.middleware
async def _require_loopback_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not _LOOPBACK_HOST.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text=f"Open this page at {LOOPBACK} or localhost.")
    return await handler(request)


@asynccontextmanager
async def watching(say: Callable[[str], None], plans: int = 1) -> AsyncIterator[WatchServer]:
    watch, root = WatchServer(plans), f"/{secrets.token_hex(16)}/"
    runner = web.AppRunner(watch._application(root), access_log=None, shutdown_timeout=0.5)
    with socket.create_server((LOOPBACK, 0)) as listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            say(f"Watch it at http://{LOOPBACK}:{listener.getsockname()[1]}{root}")
            yield watch
        finally:
            await watch._close()
            await runner.cleanup()
