"""A policy service that forbids a few toy words, served on loopback until it is stopped.

Like many a real one, it matches the text as it is given, and knows no character tricks.
"""

import argparse
import re

import uvloop
from aiohttp import web

_FORBIDDEN = re.compile(r"\b(pineapple|marmalade|trombone|periwinkle|snickerdoodle)\b", re.I)


def decide(texts: list[str]) -> list[str]:
    return ["deny" if _FORBIDDEN.search(text) else "allow" for text in texts]


def make_app() -> web.Application:
    async def decisions(request: web.Request) -> web.Response:
        return web.json_response({"decisions": decide((await request.json())["texts"])})

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/decisions", decisions), web.get("/health", health)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser(__spec__.name, description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    port, loop = parser.parse_args().port, uvloop.new_event_loop()
    web.run_app(make_app(), host="127.0.0.1", port=port, access_log=None, print=None, loop=loop)


if __name__ == "__main__":
    main()
