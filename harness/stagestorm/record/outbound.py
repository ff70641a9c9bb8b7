"""What the outbound guard adds to `run.json`."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from stagestorm.inprocess.policy import endpoint
from stagestorm.outcomes import Outcome
from stagestorm.record.rows import Detail

_MAX_LISTED = 8


class Contact(msgspec.Struct, frozen=True):
    """A server that the user's code called or tried to call, and that the plan does not declare."""

    host: str
    port: int
    """Zero if only its name was looked up."""
    fate: Literal[
        "allowed", "past_proxy", "unattributed", "expected", "refused", "escaped", "blocked"
    ]
    """As an `Attempt`'s. `expected` is a refusal that the plan expects, `past_proxy` a call
    straight to a dependency's upstream, and `unattributed` one that may be another program's."""
    caller: str | None = None
    """A file and line, or else a program."""
    why: str | None = None
    node: str | None = None

    @property
    def stops_the_run(self) -> bool:
        return self.fate in ("refused", "escaped", "blocked")

    def __str__(self) -> str:
        server = endpoint(self.host, self.port) if self.port else self.host
        return f"{server} (from {self.caller})" if self.caller else server


def listed(contacts: Sequence[Contact]) -> str:
    more = len(contacts) - _MAX_LISTED
    return ", ".join(map(str, contacts[:_MAX_LISTED])) + (f" and {more:,} more" if more > 0 else "")


class Probe(msgspec.Struct, frozen=True):
    """One of the single requests that were sent before the load."""

    case: int
    outcome: Outcome
    latency_ms: float
    detail: Detail | None = None

    def __str__(self) -> str:
        detail = self.detail or Detail()
        if detail.expected:
            return f"{self.outcome} (expected {detail.expected}, got {detail.got})"
        why = ": ".join(filter(None, [detail.kind, detail.message]))
        return f"{self.outcome} ({why})" if why else self.outcome
