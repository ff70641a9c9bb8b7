"""A catalogue service with a few workers behind a queue, served on loopback until it is stopped.

Like many a database, it never sheds load, and does the work of a caller that has hung up.
"""

import argparse
import asyncio

import uvloop
from aiohttp import web

WORKERS, WORK_S = 3, 0.05
"""So it serves 60 calls a second."""


def make_app() -> web.Application:
    workers = asyncio.Semaphore(WORKERS)

    async def look_up(request: web.Request) -> web.Response:
        item = (await request.json())["item"]
        async with workers:
            await asyncio.sleep(WORK_S)
        return web.json_response({"text": f"{item} is in stock"})

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/items", look_up), web.get("/health", health)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser("stagestorm.reference.queue_server", description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    web.run_app(
        make_app(),
        host="127.0.0.1",
        port=parser.parse_args().port,
        backlog=4096,
        shutdown_timeout=0.1,
        access_log=None,
        print=None,
        loop=uvloop.new_event_loop(),
    )


if __name__ == "__main__":
    main()
