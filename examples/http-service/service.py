"""A small help desk, to stand in for your own service: `python service.py PORT`."""

import asyncio
import sys

from aiohttp import web

ANSWERS = {
    "refund": "Refunds reach your card within 5 days.",
    "delivery": "Delivery takes 2 days.",
}


async def ask(request):
    question = (await request.json())["question"].lower()
    await asyncio.sleep(0.01)
    topic = next((topic for topic in ANSWERS if topic in question), None)
    return web.json_response({"topic": topic, "answer": ANSWERS.get(topic, "Sorry, I don't know.")})


async def health(request):
    return web.Response(text="ok")


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/ask", ask), web.get("/health", health)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
