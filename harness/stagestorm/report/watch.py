"""Serves the report live, on loopback, while plans run.

It shows inputs and answers, so it is under a random path that no other user can guess.
"""

import asyncio
import json
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from aiohttp import web
from aiohttp.typedefs import Handler

from stagestorm.judge.summary import SUMMARY
from stagestorm.outcomes import Verdict
from stagestorm.record.manifest import Manifest
from stagestorm.record.rows import Sink
from stagestorm.report.html import REPORT
from stagestorm.report.html.following import Following
from stagestorm.report.html.page import as_json, render, render_page
from stagestorm.report.live import Live

_HOST = "127.0.0.1"
# Any port, since a tunnel may change it. Another name would be a web page's DNS, pointed here.
_OWN_NAME = re.compile(r"(?i)(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_EVERY_S = 1.0
# Snapshots are made on the loop that plays the faults, so a large one is made less often.
_MOST_OF_THE_TIME = 0.02
_HANDOVER_S = 5.0
_WORST_FIRST = (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS)


@dataclass(frozen=True)
class _Finished:
    name: str
    verdict: Verdict
    report: Path | None

    @classmethod
    def of(cls, folder: Path) -> Self:
        """A full disk may have left it with no reports."""
        with suppress(OSError):
            summary = json.loads((folder / SUMMARY).read_bytes())
            if (folder / REPORT).is_file():
                return cls(summary["name"], Verdict(summary["verdict"]), folder / REPORT)
        return cls(folder.name, Verdict.INCONCLUSIVE, None)


class Watch:
    """A page gets snapshots from `events`, and the last of them sends it to a report."""

    def __init__(self, plans: int) -> None:
        self._plans = plans
        self._following: Following | None = None
        self._finished: list[_Finished] = []
        self._over = asyncio.Event()
        self._pages = 0
        """How many are following, or are on their way to the final report."""
        self._handed_over = asyncio.Event()
        self._snapshot, self._fresh_until = b"", 0.0

    def begin(self, manifest: Manifest, live: Live) -> Sink:
        """A run's load is about to start."""
        self._following, self._fresh_until = Following(manifest.plan, live), 0.0
        return self._following

    async def finish(self, folder: Path) -> None:
        """That run has been judged, and its report saved."""
        self._finished.append(await asyncio.to_thread(_Finished.of, folder))
        self._following, self._fresh_until = None, 0.0

    async def _close(self) -> None:
        """Waits a moment for the open pages to fetch the final report, if there are any."""
        self._following, self._fresh_until = None, 0.0
        self._over.set()
        if self._pages and self._final_report():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._handed_over.wait(), _HANDOVER_S)

    def _application(self, root: str) -> web.Application:
        middlewares = [_only_by_its_own_name, web.normalize_path_middleware()]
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
        """One snapshot serves every page, and with no page open none is made."""
        if (began := time.monotonic()) >= self._fresh_until:
            worked = time.thread_time()
            self._snapshot = f"data: {as_json(self._state())}\n\n".encode()
            worked = time.thread_time() - worked
            self._fresh_until = began + max(0.9 * _EVERY_S, worked / _MOST_OF_THE_TIME)
        return self._snapshot

    def _final_report(self) -> str | None:
        """That of the worst run. A pass must not hide a failure, or a plan that did not run."""
        if not (ranks := [_WORST_FIRST.index(finished.verdict) for finished in self._finished]):
            return None
        worst = ranks.index(min(ranks))
        if self._finished[worst].verdict is Verdict.PASS and len(ranks) < self._plans:
            return None
        return f"report/{worst + 1}" if self._finished[worst].report else None

    def _state(self) -> dict[str, object]:
        over, run = self._over.is_set(), self._following
        if over and (report := self._final_report()):
            return {"over": True, "report": report}
        status = run.status() if run else None
        wrong, errors = (run.examples(wrong=kind) if run else [] for kind in (True, False))
        return {
            "over": over,
            "title": f"Running: {status.name}" if status else "Stagestorm",
            "status": render("status.html.jinja", run=status, finished=self._finished, over=over),
            "examples": render("examples.html.jinja", wrong=wrong, errors=errors),
            "timeline": run.timeline() if run else None,
        }


async def _ask_for_the_path(_: web.Request) -> web.Response:
    raise web.HTTPNotFound(text="Open the whole address that the run printed, with its path.")


@web.middleware
async def _only_by_its_own_name(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not _OWN_NAME.fullmatch(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text=f"Open this page at {_HOST} or localhost.")
    return await handler(request)


@asynccontextmanager
async def watching(say: Callable[[str], None], plans: int = 1) -> AsyncIterator[Watch]:
    watch, root = Watch(plans), f"/{secrets.token_hex(16)}/"
    runner = web.AppRunner(watch._application(root), access_log=None, shutdown_timeout=0.5)
    with socket.create_server((_HOST, 0)) as listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            say(f"Watch it at http://{_HOST}:{listener.getsockname()[1]}{root}")
            yield watch
        finally:
            await watch._close()
            await runner.cleanup()
