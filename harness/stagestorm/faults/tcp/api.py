"""Wraps toxiproxy-python, and adds what it lacks: our own sockets, deadlines and read-back."""

import asyncio
import re
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import requests
from prometheus_client.parser import text_string_to_metric_families
from requests.adapters import HTTPAdapter
from toxiproxy.api import validate_response
from toxiproxy.exceptions import InvalidToxic, NotFound, ProxyExists
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from stagestorm.faults.tcp.toxics import GATE_SHUT, ProxyState, Setting, Toxic

_DEADLINE_S = 5.0
# Data that is already past a gate must leave before the chain's end changes. If its client has
# given up and the change comes first, the proxy hangs for ever.
_DRAIN_S = 0.03
_MAX_REFUSAL = 200

ByteCounts = Counter[tuple[str, str]]
"""By proxy and stream."""


class ProxyError(Exception):
    """An injection, removal or read-back failed or missed its deadline."""


class _Absent(ProxyError):
    """The server has no such proxy, toxic or page."""


class ProxyRoute(NamedTuple):
    listen: str
    upstream: str


class _Adapter(HTTPAdapter):
    """Sends every request over a socket from `connect`, whatever its URL."""

    def __init__(self, connect: Callable[[float], socket.socket]) -> None:
        class Connection(HTTPConnection):
            def connect(self) -> None:
                self.sock = connect(_DEADLINE_S + 1)

        super().__init__()
        self._pool = HTTPConnectionPool("localhost")
        self._pool.ConnectionCls = Connection

    def get_connection_with_tls_context(self, *_: Any, **__: Any) -> HTTPConnectionPool:
        return self._pool

    def close(self) -> None:
        self._pool.close()


class ToxiproxyApi:
    """The API of one server, real or embedded."""

    def __init__(self, connect: Callable[[float], socket.socket]) -> None:
        """`connect` takes a timeout in seconds."""
        self._connect = connect

    async def version(self) -> str:
        text = (await self._call("get", "/version")).text.strip()
        # Older servers answer in plain text.
        if not (match := re.fullmatch(r'\{"version": ?"([\w.+-]+)"\}|(\d+\.\d+\.\d+)', text)):
            raise ProxyError("what answers there is not Toxiproxy")
        return "unknown" if match[1] == "git" else match[1] or match[2]

    async def routes(self) -> dict[str, ProxyRoute]:
        """Each of the server's proxies, by name."""
        found = (await self._call("get", "/proxies")).json()
        return {
            name: ProxyRoute(proxy["listen"], proxy["upstream"]) for name, proxy in found.items()
        }

    async def create(self, proxy: str, listen: str, upstream: str) -> None:
        await self._call(
            "post", "/proxies", {"name": proxy, "listen": listen, "upstream": upstream}
        )
        await self._confirm(proxy, ProxyState())

    async def remove(self, proxy: str) -> None:
        """With its toxics and connections. Does nothing if there is no such proxy."""
        with suppress(_Absent):
            # Deleting a proxy that is stuck would lock the whole server. Reading it only fails.
            await self._read(proxy)
            await self._call("delete", f"/proxies/{proxy}")
            await self._read(proxy)
            raise ProxyError("the proxy accepted the removal, but is still there")

    async def apply(self, proxy: str, wanted: ProxyState) -> ProxyState:
        """Changes only what differs, which also completes an earlier change that was cut short.

        Returns the state that it found.
        """
        found, toxics = await self._read(proxy), f"/proxies/{proxy}/toxics"
        gates, removed = found.to_shut_for(wanted), found.to_remove_for(wanted)
        for gate in gates:
            await self._call("post", f"{toxics}/{gate.name}", asdict(GATE_SHUT))
        if gates:
            await asyncio.sleep(_DRAIN_S)
        for toxic in removed:
            await self._call("delete", f"{toxics}/{toxic.name}")
        for toxic, setting in wanted.toxics.items():
            if toxic in removed or toxic not in found.toxics:
                await self._call("post", toxics, asdict(toxic) | asdict(setting))
            elif found.toxics[toxic] != setting:
                await self._call("post", f"{toxics}/{toxic.name}", asdict(setting))
        for gate in gates:
            await self._call("post", f"{toxics}/{gate.name}", asdict(wanted.toxics[gate]))
        if found.enabled != wanted.enabled:
            await self._call("post", f"/proxies/{proxy}", {"enabled": wanted.enabled})
        await self._confirm(proxy, wanted)
        return found

    async def bytes_received(self) -> ByteCounts | None:
        """None from a server with no metrics.

        Toxiproxy adds a connection's bytes to this only when the connection ends.
        """
        try:
            metrics = (await self._call("get", "/metrics")).content.decode()
        except _Absent:
            return None
        counts = ByteCounts()
        for family in text_string_to_metric_families(metrics):
            for sample in family.samples:
                if sample.name == "toxiproxy_proxy_received_bytes_total":
                    counts[sample.labels["proxy"], sample.labels["direction"]] += int(sample.value)
        return counts

    async def _read(self, proxy: str) -> ProxyState:
        found = (await self._call("get", f"/proxies/{proxy}")).json()
        toxics = {
            Toxic(t["name"], t["type"], t["stream"]): Setting(t["attributes"], t["toxicity"])
            for t in found["toxics"]
        }
        return ProxyState(found["enabled"], toxics)

    async def _confirm(self, proxy: str, wanted: ProxyState) -> None:
        """Toxiproxy accepts an attribute that it does not know, and ignores it."""
        if await self._read(proxy) != wanted:
            raise ProxyError("the proxy accepted the change, but reads back differently")

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            async with asyncio.timeout(_DEADLINE_S):
                response = await asyncio.to_thread(self._send, method, path, body)
        except TimeoutError:
            raise ProxyError(
                f"the proxy did not answer within {_DEADLINE_S:g}s, "
                "as happens when a client has stopped reading its replies"
            ) from None
        except OSError:
            raise ProxyError("the proxy could not be reached") from None
        except NotFound as error:
            raise _Absent(_refusal(error.args[0])) from None
        except (InvalidToxic, ProxyExists) as error:
            raise ProxyError(_refusal(error.args[0])) from None
        if response.status_code >= 300:
            raise ProxyError(_refusal(response.content or b"%d" % response.status_code))
        return response

    def _send(self, method: str, path: str, body: Any) -> Any:
        # The library's own calls go to one global address, over a socket that takes no key.
        with requests.Session() as session:
            session.trust_env = False
            session.mount("http://", _Adapter(self._connect))
            response = session.request(
                method,
                f"http://localhost{path}",
                json=body,
                # Frees the thread, which the caller's deadline only abandons.
                timeout=_DEADLINE_S + 1,
                allow_redirects=False,
            )
        return validate_response(response)


def _refusal(body: bytes) -> str:
    text = " ".join(body.decode(errors="replace").split())
    return f"the proxy refused, with {text[:_MAX_REFUSAL]}"
