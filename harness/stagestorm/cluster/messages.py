"""What the coordinator says to its Ray driver and to each node's agent, and what they answer."""

import msgspec

from stagestorm.cluster.gate import Pass
from stagestorm.cluster.layout import Machine
from stagestorm.errors import Problem
from stagestorm.fleet.hosting import Cluster
from stagestorm.record.manifest import AnyReason, TcpProxyKind
from stagestorm.record.outbound import Contact, ProbeResult
from stagestorm.record.rows import CallRow, EventRow, ResourceRow, StageRow

ARRIVAL_TIMEOUT_S = 180.0
"""How long Ray may take to start the agents."""


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Survey(_Message, frozen=True):
    """From the driver: the cluster as it is, and the coordinator's own place in it."""

    address: str
    host: str
    machines: list[Machine]


class Ticket(_Message, frozen=True):
    """All that an agent is started with. It is the only thing of ours that Ray carries to it."""

    version: str
    name: str
    cluster: Cluster
    gate: Pass
    door: int


class Deploy(_Message, frozen=True):
    archive: str
    tickets: list[Ticket]


class Failed(_Message, frozen=True):
    """From the driver: it could not join, or an agent has ended."""

    why: str


class Ping(_Message, frozen=True):
    """Answered with the node's clock."""


class Open(_Message, frozen=True):
    """Start the tunnel, the proxies, the Locust workers and the actors. Answered with Opened."""

    plan_json: str
    search_paths: list[str]
    env: dict[str, str]
    secrets: list[str]
    actors: list[int]
    workers: dict[str, int]
    """The door of each."""
    forwarded: dict[int, tuple[str, int]]
    """For each of these doors, the loopback address that is to lead there."""
    ports: dict[str, int | None]
    allowed_hosts: list[str]


class Opened(msgspec.Struct, frozen=True):
    request_addresses: list[str]
    proxy: TcpProxyKind
    counted: tuple[str, ...]
    remarks: list[str]


class Build(_Message, frozen=True):
    """Have the actors build the target. Answered with the baselines, if the plan has any."""

    baselines: str | None = None


class SendProbe(_Message, frozen=True):
    """Send one request before the load. Answered with Probed."""

    number: int
    case: int


class Probed(msgspec.Struct, frozen=True):
    probe: ProbeResult
    called: set[str]
    """The dependencies that have had a call."""


class Listen(_Message, frozen=True):
    """Send Rows from now on."""


class Change(_Message, frozen=True):
    fault: str
    on: bool


class Finish(_Message, frozen=True):
    """Stop the target. Answered with Finished."""


class Finished(msgspec.Struct, frozen=True):
    problems: list[AnyReason]
    counted: tuple[str, ...]
    learned: list[str] = []
    """The secrets that the node's processes came to know."""


class Doubt(_Message, frozen=True):
    """Answered with the reasons to think that this fault tested nothing on the node."""

    fault: str


class Logs(_Message, frozen=True):
    """Answered with the end of each log, by its file's name."""


Order = Ping | Open | Build | SendProbe | Listen | Change | Finish | Doubt | Logs


class Answer(_Message, frozen=True):
    number: int
    value: msgspec.Raw
    problems: list[Problem] = []
    """Why the order could not be carried out."""
    failure: AnyReason | None = None
    """The same, for an order about a fault."""


class Rows(_Message, frozen=True):
    """Their times are on the node's clock."""

    stages: list[StageRow] = []
    events: list[EventRow] = []
    calls: list[CallRow] = []
    resources: list[ResourceRow] = []


class Contacted(_Message, frozen=True):
    contact: Contact
