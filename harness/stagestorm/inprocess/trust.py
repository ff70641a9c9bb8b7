"""Makes a Python process's TLS clients accept the run's authority, beside what they trust already.

Variables such as SSL_CERT_FILE do not reach a client that names a file of its own.
"""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

from .imports import after_import
from .policy import Policy


def install(policy: Policy) -> None:
    if not policy.authority:
        return
    try:
        with open(policy.authority, encoding="ascii") as file:  # noqa: PTH123
            certificate = file.read()
    except OSError:  # The process has outlived the run.
        return
    after_import("ssl", partial(_patch_ssl, certificate))
    after_import("grpc", partial(_patch_grpc, certificate))


def _patch_ssl(certificate: str, ssl: Any) -> None:
    """A context gains it at its first connection, so it may have been made at any time.

    gevent and truststore override the public `wrap_socket` and `wrap_bio`, and all end in these.
    """
    # The class below the one in C, as gevent may have put a subclass in its place.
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
    """Its default roots come from GRPC_DEFAULT_SSL_ROOTS_FILE_PATH."""
    if not (credentials := getattr(grpc, "ssl_channel_credentials", None)):
        return

    @wraps(credentials)
    def trusting(root_certificates: Any = None, *args: Any, **kwargs: Any) -> Any:
        if root_certificates and isinstance(root_certificates, bytes):
            root_certificates += b"\n" + certificate.encode()
        return credentials(root_certificates, *args, **kwargs)

    grpc.ssl_channel_credentials = trusting
