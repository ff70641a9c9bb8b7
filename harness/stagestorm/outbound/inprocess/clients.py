"""Patches Python's network clients: their look-ups, their connections and what their TLS trusts.

An audit hook would miss uvloop, could not redirect a connection, and would slow each `id()`.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from ...hosts import LOOPBACK, is_address
from .destinations import Destinations
from .imports import after_import

_Function = Callable[..., Any]

_INTERNET = (socket.AF_INET, socket.AF_INET6)


def guard_sockets(destinations: Destinations) -> None:
    def wrap(owner: Any, **wrappers: Callable[[Destinations, _Function], _Function]) -> None:
        for name, wrapper in wrappers.items():
            original = getattr(owner, name)
            wrapped = wraps(original)(wrapper(destinations, original))
            if isinstance(owner, ModuleType):
                wrapped.__module__ = owner.__name__  # Pickle finds a function by where it is.
            setattr(owner, name, wrapped)

    look_ups = partial(
        wrap, getaddrinfo=_getaddrinfo, gethostbyname=_by_name, gethostbyname_ex=_by_name
    )
    sockets = partial(wrap, connect=_connect, connect_ex=_connect_ex, sendto=_sendto)

    def uvloop(module: Any) -> None:
        wrap(module.Loop, getaddrinfo=_loop_getaddrinfo, create_connection=_create_connection)
        wrap(module.Loop, create_datagram_endpoint=_create_datagram_endpoint)

    def gevent(module: Any) -> None:
        look_ups(module)
        sockets(module.socket)

    look_ups(socket)
    sockets(socket.socket)
    # asyncio looks up in a thread, whose stack does not include the user's line.
    after_import(
        "asyncio.base_events", lambda m: wrap(m.BaseEventLoop, getaddrinfo=_loop_getaddrinfo)
    )
    after_import("uvloop", uvloop)
    after_import("gevent.socket", gevent)


def _text(host: Any) -> str:
    return host.decode(errors="replace") if isinstance(host, (bytes, bytearray)) else host


def _number(port: Any) -> int:
    """The port as a number, or zero if there is none."""
    with suppress(OSError, TypeError):
        return int(port) if str(_text(port)).isdecimal() else socket.getservbyname(_text(port))
    return 0


def _is_named(host: Any) -> bool:
    return bool(host) and isinstance(_text(host), str) and not is_address(_text(host))


def _getaddrinfo(destinations: Destinations, original: _Function) -> _Function:
    def getaddrinfo(host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        flags = kwargs.get("flags", args[3] if len(args) > 3 else 0)
        if not _is_named(host) or flags & socket.AI_NUMERICHOST:
            return original(host, port, *args, **kwargs)
        name = destinations.name_to_look_up(_text(host), number := _number(port))
        try:
            found = original(name, port, *args, **kwargs)
            stand_in = destinations.looked_up(name, number, (each[4][0] for each in found))
        except socket.gaierror:
            # A routed name does not have to resolve.
            if not (stand_in := destinations.stand_in(name, number)):
                raise
        return original(stand_in, port, *args, **kwargs) if stand_in else found

    return getaddrinfo


def _loop_getaddrinfo(destinations: Destinations, original: _Function) -> _Function:
    async def getaddrinfo(loop: Any, host: Any, port: Any, **kwargs: Any) -> Any:
        if not _is_named(host):
            return await original(loop, host, port, **kwargs)
        name = destinations.name_to_look_up(_text(host), number := _number(port))
        try:
            found = await original(loop, name, port, **kwargs)
            stand_in = destinations.looked_up(name, number, (each[4][0] for each in found))
        except socket.gaierror:
            if not (stand_in := destinations.stand_in(name, number)):
                raise
        return await original(loop, stand_in, port, **kwargs) if stand_in else found

    return getaddrinfo


def _by_name(destinations: Destinations, original: _Function) -> _Function:
    def by_name(host: Any) -> Any:
        if not _is_named(host):
            return original(host)
        found = original(name := destinations.name_to_look_up(_text(host), 0))
        destinations.looked_up(name, 0, [found] if isinstance(found, str) else found[2])
        return found

    return by_name


def _resolved(sock: Any, address: Any) -> tuple[Any, ...] | None:
    """None if `address` is not a host and a port. The original method then handles it."""
    is_pair = isinstance(address, tuple) and len(address) > 1 and isinstance(address[1], int)
    if not (is_pair and sock.family in _INTERNET and isinstance(_text(address[0]), str)):
        return None
    if (host := _text(address[0])) == "<broadcast>":
        return "255.255.255.255", address[1]
    if not _is_named(host):
        return (host or "0.0.0.0", *address[1:])
    return socket.getaddrinfo(host, address[1], sock.family, sock.type)[0][4]


def _destination(destinations: Destinations, sock: Any, address: Any) -> Any:
    if not (resolved := _resolved(sock, address)):
        return address
    if sock.type == socket.SOCK_DGRAM:
        # Connecting sends nothing, and is the usual way to learn this machine's own address.
        if not destinations.allows(resolved[0]):
            sock.__class__ = _checking_each_send(sock.__class__, destinations)
        return address
    if route := destinations.connect_to(*resolved[:2]):
        return LOOPBACK if sock.family == socket.AF_INET else f"::ffff:{LOOPBACK}", route
    return resolved if address[0] else address


@cache
def _checking_each_send(kind: type, destinations: Destinations) -> type:
    def checked(original: _Function) -> _Function:
        def send(sock: Any, *args: Any) -> Any:
            destinations.send_to(*sock.getpeername()[:2])
            return original(sock, *args)

        return send

    methods = {name: checked(getattr(kind, name)) for name in ("send", "sendall")}
    return type(kind.__name__, (kind,), {"__slots__": (), **methods})


def _connect(destinations: Destinations, original: _Function) -> _Function:
    return lambda sock, address: original(sock, _destination(destinations, sock, address))


def _connect_ex(destinations: Destinations, original: _Function) -> _Function:
    def connect_ex(sock: Any, address: Any) -> Any:
        try:
            return original(sock, _destination(destinations, sock, address))
        except ConnectionRefusedError as error:
            return error.errno

    return connect_ex


def _sendto(destinations: Destinations, original: _Function) -> _Function:
    def sendto(sock: Any, *args: Any) -> Any:
        if args and (resolved := _resolved(sock, args[-1])):
            destinations.send_to(*resolved[:2])
        return original(sock, *args)

    return sendto


def _create_connection(destinations: Destinations, original: _Function) -> _Function:
    """uvloop's own method looks up and connects in C, where the socket hooks do not run."""

    async def create_connection(
        loop: Any, protocol_factory: Any, host: Any = None, port: Any = None, **kwargs: Any
    ) -> Any:
        if not host:
            return await original(loop, protocol_factory, host, port, **kwargs)
        addresses = [_text(host)]
        if _is_named(host):
            family = kwargs.get("family", 0)
            found = await loop.getaddrinfo(host, port, family=family, type=socket.SOCK_STREAM)
            addresses = [each[4][0] for each in found]
        if kwargs.get("ssl") and kwargs.get("server_hostname") is None:
            kwargs["server_hostname"] = _text(host)

        async def connect(address: str) -> Any:
            if route := destinations.connect_to(address, _number(port)):
                options = {**kwargs, "family": socket.AF_INET}
                return await original(loop, protocol_factory, LOOPBACK, route, **options)
            return await original(loop, protocol_factory, address, port, **kwargs)

        for address in addresses[:-1]:
            try:
                return await connect(address)
            except OSError as error:
                # As in uvloop, a failed TLS handshake is final. Only that error has `library`.
                if hasattr(error, "library"):
                    raise
        return await connect(addresses[-1])

    return create_connection


def _create_datagram_endpoint(destinations: Destinations, original: _Function) -> _Function:
    async def create_datagram_endpoint(
        loop: Any,
        protocol_factory: Any,
        local_addr: Any = None,
        remote_addr: Any = None,
        **kwargs: Any,
    ) -> Any:
        if isinstance(remote_addr, tuple) and remote_addr[0]:
            family = kwargs.get("family", 0)
            found = await loop.getaddrinfo(*remote_addr[:2], family=family, type=socket.SOCK_DGRAM)
            destinations.send_to(*found[0][4][:2])
        return await original(loop, protocol_factory, local_addr, remote_addr, **kwargs)

    return create_datagram_endpoint


def trust_authority(certificate_file: str) -> None:
    """Makes TLS clients accept the run's certificate authority, as well as those they trust.

    Variables such as SSL_CERT_FILE have no effect on a client that names its own file.
    """
    try:
        with open(certificate_file, encoding="ascii") as file:  # noqa: PTH123
            certificate = file.read()
    except OSError:  # The process has outlived the run.
        return
    after_import("ssl", partial(_patch_ssl, certificate))
    after_import("grpc", partial(_patch_grpc, certificate))


def _patch_ssl(certificate: str, ssl: Any) -> None:
    """Adds the certificate at a context's first connection, so older contexts get it too.

    gevent and truststore override the public `wrap_socket` and `wrap_bio`, but all call the private
    methods that are patched here.
    """
    # The direct subclass of the C class, because gevent may have replaced `SSLContext`.
    context_class = ssl.SSLContext.__mro__[-3]

    def trusting(wrap: Any) -> Any:
        def wrapper(context: Any, *args: Any, **kwargs: Any) -> Any:
            connection = wrap(context, *args, **kwargs)
            if not connection.server_side and "_stagestorm_trusted" not in vars(context):
                context.load_verify_locations(cadata=certificate)
                context._stagestorm_trusted = True
            return connection

        return wrapper

    for name in ("_wrap_socket", "_wrap_bio"):
        setattr(context_class, name, trusting(getattr(context_class, name)))


def _patch_grpc(certificate: str, grpc: Any) -> None:
    """Patches only explicit roots. The default ones come from GRPC_DEFAULT_SSL_ROOTS_FILE_PATH."""
    if not (credentials := getattr(grpc, "ssl_channel_credentials", None)):
        return

    @wraps(credentials)
    def trusting(root_certificates: Any = None, *args: Any, **kwargs: Any) -> Any:
        if root_certificates and isinstance(root_certificates, bytes):
            root_certificates += b"\n" + certificate.encode()
        return credentials(root_certificates, *args, **kwargs)

    grpc.ssl_channel_credentials = trusting
