"""The plan lines and flags that mend a run which the outbound guard stopped."""

from collections.abc import Iterator, Sequence

from stagestorm.inprocess.policy import endpoint, is_loopback

_SCHEMES = {0: "https", 443: "https", 80: "http"}


def for_a_call(host: str, port: int, *, escaped: bool) -> Iterator[str]:
    """A client that escaped the guard cannot be routed or refused by it either."""
    if not escaped:
        simulated = f'{{simulate: openai, replaces: "{_address(host, port)}"}}'
        yield f"If it is an LLM, simulate it: `dependencies: {{llm: {simulated}}}`"
    yield f"To call it under the full load, pass `--allow-host {host}`"
    yield f"To aim faults at it too, also declare it: {_declared(host, port, escaped)}"
    if not escaped:
        expected = f'`outbound: {{expect_refused: ["{host}"]}}`'
        yield f"If the app works without it, as without telemetry: {expected}"


def for_a_bypass(name: str, variables: Sequence[str], host: str, port: int) -> Iterator[str]:
    now = f", which now sets {', '.join(variables)}" if variables else ""
    yield f"If the app reads that address from a variable, give its name as {name}'s `env`{now}"
    yield f'If the address is in its code, add `replaces: "{_address(host, port)}"` to {name}'
    allow = "" if is_loopback(host) else f", and keep --allow-host {host}"
    yield f"If that server is something else, declare it: {_declared(host, port, False)}{allow}"


def _declared(host: str, port: int, escaped: bool) -> str:
    """A database's driver may be written in C, and is then reached only through a variable."""
    env = ", env: ITS_VARIABLE" if escaped or port not in _SCHEMES else ""
    return f'`dependencies: {{NAME: {{upstream: "{_address(host, port)}"{env}}}}}`'


def _address(host: str, port: int) -> str:
    """On any other port, there is no telling whether it has TLS."""
    server = endpoint(host, port)
    return f"{_SCHEMES[port]}://{server.rpartition(':')[0]}" if port in _SCHEMES else server
