"""Calls HOST:PORT with each kind of client, swallows what goes wrong, and prints who got through.

Each client takes the next port, so that its attempt can be told from the others'.
"""

import asyncio
import json
import socket
import subprocess
import sys
import urllib.request

import aiohttp
import httpx
import openai
import requests
import uvloop


def with_requests(host, port):
    requests.get(f"http://{host}:{port}/").raise_for_status()


def with_urllib(host, port):
    urllib.request.urlopen(f"http://{host}:{port}/").close()


def with_a_socket(host, port):
    with socket.socket(socket.AF_INET6 if "[" in host else socket.AF_INET) as raw:
        assert raw.connect_ex((host.strip("[]"), port)) == 0


async def with_httpx(host, port):
    async with httpx.AsyncClient(verify=False) as client:
        await client.get(f"http://{host}:{port}/")


async def with_aiohttp(host, port):
    async with aiohttp.ClientSession() as session:
        await session.get(f"http://{host}:{port}/")


async def with_openai(host, port):
    client = openai.AsyncOpenAI(base_url=f"http://{host}:{port}/v1", api_key="k", max_retries=0)
    await client.chat.completions.create(model="m", messages=[])


async def with_streams(host, port):
    (await asyncio.open_connection(host.strip("[]"), port))[1].close()


def with_gevent(host, port):
    import gevent.socket

    gevent.socket.create_connection((host.strip("[]"), port)).close()


def with_a_child(host, port):
    code = f"import socket; socket.create_connection(({host.strip('[]')!r}, {port}))"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def with_curl(host, port):
    subprocess.run(["curl", "--fail", f"http://{host}:{port}/"], check=True, capture_output=True)


def on(run, client):
    return lambda host, port: run(client(host, port))


CLIENTS = {
    **{f.__name__: f for f in (with_requests, with_urllib, with_a_socket, with_gevent)},
    **{
        f"{client.__name__} {loop.__name__}": on(loop.run, client)
        for client in (with_httpx, with_aiohttp, with_openai, with_streams)
        for loop in (asyncio, uvloop)
    },
    **{f.__name__: f for f in (with_a_child, with_curl)},
}

if __name__ == "__main__":
    through = {}
    for host in sys.argv[2:]:
        for port, (name, call) in enumerate(CLIENTS.items(), int(sys.argv[1])):
            try:
                call(host, port)
                through.setdefault(name, {})[host] = True
            except Exception:
                through.setdefault(name, {})[host] = False
    print(json.dumps(through))
