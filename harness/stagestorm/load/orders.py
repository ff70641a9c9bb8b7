"""What a Locust worker is told to do."""

import msgspec

from stagestorm.plan.schedule import Deck, Schedule
from stagestorm.plan.traffic import Locustfile, Users

LAST_WORDS_S = 60.0
"""How long a locustfile may take to stop its users and run its `quitting` listeners."""


class Share(msgspec.Struct, frozen=True, tag=True):
    """A worker sends the requests whose id, divided by `period`, leaves one of its `turns`."""

    source: Schedule | Users
    timeout_s: float
    actors: list[str]
    deck: Deck = Deck()
    seed: int = 0
    turns: tuple[int, ...] = (0,)
    period: int = 1
    first_actor: int = 0
    """The number of the first of `actors`, which are those of the worker's own machine."""


class Script(msgspec.Struct, frozen=True, tag=True):
    """Run a user's own locustfile."""

    file: Locustfile
    timeout_s: float
    host: str | None
    env: dict[str, str]
    allowed_hosts: list[str]
    secrets: list[str]
    seed: int
    needed_s: float
    """How long the load must last for the plan's faults and warm-up."""
    rehearsal: bool
    """Only see that it loads, and fire none of its events."""
