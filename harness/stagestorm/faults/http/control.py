"""What the coordinator and the HTTP proxy say to each other."""

from typing import Any, Literal

import msgspec

from stagestorm.outbound.company_proxy import CompanyProxy
from stagestorm.record.fault_problems import HttpProxyStalled
from stagestorm.record.manifest import AnyReason
from stagestorm.record.rows import CallRow

MAX_STALL_S = 3.0
STALLED = HttpProxyStalled(MAX_STALL_S)


class _Order(msgspec.Struct, tag=True):
    pass


Mode = Literal["watched", "unwatched", "raw"]
"""Calls meet faults and are recorded; or they are only addressed; or nothing is read at all."""


class Certificate(msgspec.Struct):
    file: str
    """It holds the key too."""
    hosts: list[str]
    """A client's TLS is ended only if it asks for one of these."""


class Open(_Order):
    """Listen on `port`, and pass all that arrives there to one upstream."""

    dependency: str
    port: int
    upstream_host: str
    upstream_port: int
    tls: bool
    host_header: str | None
    """What replaces a `Host` that names the proxy, or is one of `aliases`."""
    aliases: list[str]
    certificate: Certificate | None
    mode: Mode
    company_proxy: CompanyProxy | None


class Inject(_Order):
    fields: dict[str, Any]
    """Those of the fault's model."""


class Lift(_Order):
    fault: str


class Finish(_Order):
    """Report the calls that are still open too."""


Order = Open | Inject | Lift | Finish


class Report(msgspec.Struct):
    """`calls` are new since the last report. The rest is for the whole run."""

    obeyed: int
    """How many orders have been carried out."""
    calls: list[CallRow]
    matched: dict[str, int]
    """For each fault, the calls that had its path and method while it was active."""
    hits: dict[str, int]
    """Those of them that it was applied to."""
    unread: set[str]
    """The dependencies that had a connection in which calls could not be told apart."""
    problems: list[AnyReason]
