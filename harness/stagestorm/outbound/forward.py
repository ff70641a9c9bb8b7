"""Starts the forward proxy, and makes the variables that point the user's programs at it."""

import json
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from stagestorm.hosts import LOCALHOST_SPELLINGS, LOOPBACK
from stagestorm.outbound.forward_server import SETTINGS_VARIABLE, Settings
from stagestorm.outbound.inprocess.policy import PROXY_SWAPS_VARIABLE, Policy
from stagestorm.processes.supervisor import Child, Supervisor, python_module

_NAME = "forward-proxy"
_START_TIMEOUT_S = 60.0
_USUAL_SCHEMES = ("http", "https", "all", "grpc")
_RARE_SCHEMES = ("ws", "wss", "ftp", "socks")


@asynccontextmanager
async def forward_proxy(
    supervisor: Supervisor, policy: Policy, environ: Mapping[str, str], number: int = 1
) -> AsyncIterator[tuple[dict[str, str], Child]]:
    """Yields the variables to set, and the process. `environ` may name the user's own proxy.

    A run has one forward proxy for each set of routes. `number` tells them apart.
    """
    name = _NAME if number == 1 else f"{_NAME}-{number}"
    port, own = supervisor.reserve_port(), _own_proxies(environ)
    ready = supervisor.scratch / f"{_NAME}-{port}.ready"
    settings = Settings(port, secrets.token_hex(16), policy.to_json(), own, str(ready))

    async def listens() -> bool:
        return ready.exists()

    command = python_module("stagestorm.outbound.forward_server")
    env = {**environ, SETTINGS_VARIABLE: json.dumps(settings)}
    async with supervisor.start(name, command, env=env, grace_s=0, trusted=True) as process:
        await process.until_ready(listens, _START_TIMEOUT_S)
        yield _variables(settings, policy, environ), process


def _own_proxies(environ: Mapping[str, str]) -> dict[str, str]:
    """The user's proxies by scheme. As in Python's clients, lower case wins even if it is empty."""
    values = {
        scheme: environ.get(f"{scheme}_proxy", environ.get(f"{scheme.upper()}_PROXY"))
        for scheme in (*_USUAL_SCHEMES, *_RARE_SCHEMES, "no")
    }
    return {scheme: value for scheme, value in values.items() if value}


def _variables(settings: Settings, policy: Policy, environ: Mapping[str, str]) -> dict[str, str]:
    own = settings.own_proxies
    ours, in_python = {}, {}
    for scheme in (*_USUAL_SCHEMES, *(own.keys() & _RARE_SCHEMES)):
        # The user name tells the proxy which of the user's own variables the client would obey.
        ours[scheme] = f"http://{scheme}:{settings.token}@{LOOPBACK}:{settings.port}"
        in_python[scheme] = ours[scheme] if scheme in own else ""

    routed = {route.rpartition(":")[0] for route in policy.routes}
    # Not `::1`: some clients cannot parse it, and gRPC would exempt every address that ends in it.
    ours["no"] = ",".join(name for name in LOCALHOST_SPELLINGS if name not in routed)
    in_python["no"] = own.get("no", "")
    if own.keys() - {"no"} and in_python["no"] != "*":
        in_python["no"] = ",".join(filter(None, (in_python["no"], *LOCALHOST_SPELLINGS)))

    swaps = {
        name: (ours[scheme], in_python[scheme])
        for scheme in ours
        for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")
    }
    if "no_grpc_proxy" in environ:
        swaps["no_grpc_proxy"] = (ours["no"], "")
    swaps["NODE_USE_ENV_PROXY"] = ("1", "")
    variables = {name: value for name, (value, _) in swaps.items()}
    return variables | {PROXY_SWAPS_VARIABLE: json.dumps(swaps)}
