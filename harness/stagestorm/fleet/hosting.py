"""What the Ray host is told."""

import msgspec


class Cluster(msgspec.Struct, frozen=True):
    """A running Ray cluster, and this machine's node of it."""

    address: str
    node_id: str


class Hosting(msgspec.Struct, frozen=True):
    scratch: str
    orders_address: str | None
    """None for a warm fleet, whose actors are nurseries and are never replaced."""
    control_addresses: list[str]
    """One for each of the first actors."""
    cluster: Cluster | None
