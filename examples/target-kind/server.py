"""A WebSocket server for plan.yaml to test. It answers in capitals."""

import sys

from aiohttp import web


async def chat(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_json({"text": message.json()["question"].upper()})
    return socket


app = web.Application()
app.router.add_get("/chat", chat)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
