"""User code that calls real servers: a function target, and a service that fronts an LLM."""

import os
import sys

import aiohttp
import asyncpg
import redis.asyncio
from aiohttp import web


async def look_up(store):
    """Logs its URLs and quotes them in errors, as careless code does."""
    url = os.environ["DATABASE_URL" if store == "postgres" else "REDIS_URL"]
    print(f"connecting to {url}")
    try:
        if store == "redis":
            async with redis.asyncio.from_url(url, retry=None) as cache:
                return await cache.echo("42") == b"42"
        connection = await asyncpg.connect(url, ssl=False)
        try:
            return await connection.fetchval("select 42") == 42
        finally:
            await connection.close()
    except (OSError, redis.RedisError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
        raise ConnectionError(f"{url} failed: {error}") from None


async def front():
    """Keeps its connections to the LLM open, and answers 502 while that is down."""
    session = aiohttp.ClientSession()

    async def ask(request):
        body = {"model": "m", "messages": await request.json()}
        try:
            url = f"{os.environ['LLM_URL']}/chat/completions"
            async with session.post(url, json=body) as reply:
                return web.json_response(await reply.json())
        except aiohttp.ClientError:
            return web.Response(status=502)

    app = web.Application()
    app.router.add_post("/ask", ask)
    app.on_cleanup.append(lambda _: session.close())
    return app


def echoes_the_key():
    async def refuse(request):
        print(request.headers["Authorization"], flush=True)
        return web.json_response({"error": request.headers["Authorization"]}, status=401)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", refuse)
    return app


if __name__ == "__main__":
    web.run_app(globals()[sys.argv[1]](), host="127.0.0.1", port=int(sys.argv[2]))
