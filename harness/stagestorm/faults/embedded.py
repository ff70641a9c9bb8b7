"""The proxy that serves when Toxiproxy cannot be had: latency, timeout and disconnect only.

It speaks the part of Toxiproxy's HTTP API that `ToxiproxyApi` uses, so one adapter drives both.
It is a process of its own, so that the coordinator's pauses add no latency.
"""

import sys
from dataclasses import asdict

import uvloop
from aiohttp import web

from stagestorm.faults.embedded_relay import Relay
from stagestorm.faults.tcp.toxics import Setting, Toxic
from stagestorm.processes.limits import allow_many_open_files

_RELAYS = web.AppKey("relays", dict[str, Relay])

_routes = web.RouteTableDef()


@_routes.post("/proxies")
async def _create_proxy(request: web.Request) -> web.Response:
    body = await request.json()
    if body["name"] in request.app[_RELAYS]:
        raise web.HTTPConflict(text="proxy already exists")
    relay = Relay(_address(body["listen"]), _address(body["upstream"]))
    await _enable(relay)
    request.app[_RELAYS][body["name"]] = relay
    return web.Response(status=201)


@_routes.get("/proxies/{proxy}")
async def _show_proxy(request: web.Request) -> web.Response:
    relay = _relay(request)
    toxics = [asdict(toxic) | asdict(setting) for toxic, setting in relay.toxics.items()]
    return web.json_response({"enabled": relay.enabled, "toxics": toxics})


@_routes.post("/proxies/{proxy}")
async def _update_proxy(request: web.Request) -> web.Response:
    if (await request.json())["enabled"]:
        await _enable(_relay(request))
    else:
        _relay(request).disable()
    return web.Response()


@_routes.post("/proxies/{proxy}/toxics")
async def _add_toxic(request: web.Request) -> web.Response:
    body = await request.json()
    toxic = Toxic(body["name"], body["type"], body["stream"])
    if toxic not in Relay.SERVED:
        raise web.HTTPBadRequest(text=f"{toxic.name} needs the real Toxiproxy")
    _relay(request).set_toxic(toxic, Setting(body["attributes"], body["toxicity"]))
    return web.Response()


@_routes.post("/proxies/{proxy}/toxics/{toxic}")
async def _update_toxic(request: web.Request) -> web.Response:
    setting = Setting(**await request.json())
    _relay(request).set_toxic(_toxic(request), setting)
    return web.Response()


@_routes.delete("/proxies/{proxy}/toxics/{toxic}")
async def _remove_toxic(request: web.Request) -> web.Response:
    _relay(request).remove_toxic(_toxic(request))
    return web.Response(status=204)


@_routes.get("/metrics")
async def _metrics(request: web.Request) -> web.Response:
    lines = (
        f'toxiproxy_proxy_received_bytes_total{{direction="upstream",proxy="{name}"}} '
        f"{relay.bytes_from_clients}\n"
        for name, relay in request.app[_RELAYS].items()
    )
    return web.Response(text="".join(lines))


def _relay(request: web.Request) -> Relay:
    if relay := request.app[_RELAYS].get(request.match_info["proxy"]):
        return relay
    raise web.HTTPNotFound(text="proxy not found")


def _toxic(request: web.Request) -> Toxic:
    for toxic in _relay(request).toxics:
        if toxic.name == request.match_info["toxic"]:
            return toxic
    raise web.HTTPNotFound(text="toxic not found")


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


async def _enable(relay: Relay) -> None:
    try:
        await relay.enable()
    except OSError as error:
        raise web.HTTPInternalServerError(text=str(error)) from None


def main(address: str) -> None:
    allow_many_open_files()
    app = web.Application()
    app[_RELAYS] = {}
    app.add_routes(_routes)
    # With no signal handlers, SIGTERM ends it at once: there is nothing to save.
    loop = uvloop.new_event_loop()
    web.run_app(app, path=address, loop=loop, handle_signals=False, print=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
