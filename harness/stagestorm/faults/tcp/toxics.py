"""Turns a set of TCP faults into the state of a Toxiproxy proxy.

Each direction of a connection runs through a chain of toxics, and changing that chain is unsafe:

- A toxic must hand on the data that it holds before it can change. If a client has given up, that
  blocks for ever, and no new connection gets through.
- Adding or removing a toxic restarts its neighbour, which then draws its share of connections anew.
- Removing one from the middle leaves closing connections with wrong positions in the chain.
- Attributes are overwritten while they are in use, and a raised `rate` can crash the server.

So the chain is built before any traffic, and a fault only switches its toxic on and off. Each is
followed by a buffer that takes its data. `reset_peer` does harm even when off, and `timeout` closes
its connections only when removed, so those two are added and removed, at the chain's end. No buffer
can follow them, so a gate (an endless latency) holds the data back while they change.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

from stagestorm.faults.tcp import TOXIC_ATTRIBUTES, Stream, TcpFault

_ORDER = list(TOXIC_ATTRIBUTES)
_ADDED_ON_USE = ("reset_peer", "timeout")


@dataclass(frozen=True)
class Toxic:
    """One of a proxy's toxics, which acts on one direction. `downstream` is towards the client."""

    name: str
    type: str
    stream: Stream = "downstream"

    @property
    def buffer(self) -> "Toxic":
        """A latency has room for 1,024 chunks, also when it is off."""
        return Toxic(f"{self.name}-buffer", "latency", self.stream)


@dataclass(frozen=True)
class Setting:
    attributes: Mapping[str, int]
    toxicity: float = 1.0
    """The share of connections. Zero is off."""


LATENCY = Toxic("latency-downstream-1", type="latency")
TIMEOUT = Toxic("timeout-downstream", type="timeout")
GATES = {stream: Toxic(f"gate-{stream}", "latency", stream) for stream in get_args(Stream)}
GATE_SHUT = Setting({"latency": 10**10, "jitter": 0})

_GATE_OPEN = replace(GATE_SHUT, toxicity=0)
_NO_DELAY = Setting({"latency": 0, "jitter": 0}, toxicity=0)


@dataclass(frozen=True)
class ProxyState:
    """Whether a proxy listens, and its toxics, in the order of the chain."""

    enabled: bool = True
    toxics: Mapping[Toxic, Setting] = field(default_factory=dict)

    def to_shut_for(self, wanted: "ProxyState") -> list[Toxic]:
        """The gates that must be shut on the way to `wanted`."""
        streams = {
            toxic.stream
            for toxic in {*self.toxics, *wanted.toxics}
            if toxic.type in _ADDED_ON_USE and self.toxics.get(toxic) != wanted.toxics.get(toxic)
        }
        return [GATES[stream] for stream in streams if GATES[stream] in self.toxics]

    def to_remove_for(self, wanted: "ProxyState") -> list[Toxic]:
        """The toxics that must go on the way to `wanted`, some of them to be added again."""
        added = {toxic.stream for toxic in wanted.toxics if toxic not in self.toxics}

        def must_go(toxic: Toxic) -> bool:
            if (setting := wanted.toxics.get(toxic)) is None:
                return True
            # A timeout must stay last. It must not draw again either: it might spare a connection
            # whose data it has dropped, and the client would take one reply for another.
            redrawn = setting != self.toxics[toxic] and setting.toxicity < 1
            return toxic.type == "timeout" and (redrawn or toxic.stream in added)

        return [toxic for toxic in reversed(list(self.toxics)) if must_go(toxic)]


def state_under(active: Collection[TcpFault], planned: Iterable[TcpFault] = ()) -> ProxyState:
    """The state of one dependency's proxy while `active` are, with a place for all `planned`."""
    settings = {}
    for toxic, setting in _toxics_of([*planned, *active]):
        if toxic.type in _ADDED_ON_USE:
            settings[GATES[toxic.stream]] = _GATE_OPEN
        else:
            settings[toxic] = _NO_DELAY if toxic.type == "latency" else replace(setting, toxicity=0)
    for toxic, setting in _toxics_of(active):
        settings[toxic] = _merged(toxic, settings[toxic], setting) if toxic in settings else setting
    chain = {}
    for toxic in sorted(settings, key=_place_in_chain):
        chain[toxic] = settings[toxic]
        if toxic.type not in _ADDED_ON_USE:
            chain[toxic.buffer] = _NO_DELAY
    return ProxyState(not any(fault.closes_port for fault in active), chain)


def _place_in_chain(toxic: Toxic) -> tuple[float, str]:
    """A gate comes just before the toxics that are added on use."""
    if toxic in GATES.values():
        return _ORDER.index(_ADDED_ON_USE[0]) - 0.5, toxic.name
    return _ORDER.index(toxic.type), toxic.name


def _merged(toxic: Toxic, one: Setting, other: Setting) -> Setting:
    attributes = Counter(other.attributes)
    if toxic.type == "latency":
        attributes.update(one.attributes)
    return Setting(dict(attributes), max(one.toxicity, other.toxicity))


def _toxics_of(faults: Iterable[TcpFault]) -> Iterator[tuple[Toxic, Setting]]:
    """Faults share a toxic where its name is the same.

    With a toxic each, the first of two timeouts to end would close the connections, and two
    latencies would add up only for data that did not queue.
    """
    for fault in faults:
        if fault.inert or not (spec := fault.toxic()):
            continue
        kind, attributes = spec
        # Toxiproxy keeps a 32-bit float, from which six digits read back the same.
        share = f"{fault.connection_share:.6g}"
        marks = [] if kind in _ADDED_ON_USE else [share]
        if kind not in (*_ADDED_ON_USE, "latency"):
            marks += map(str, attributes.values())
        for stream in fault.streams:
            toxic = Toxic("-".join((kind, stream, *marks)), kind, stream)
            yield toxic, Setting(attributes, float(share))
