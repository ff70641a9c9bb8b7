"""Guards this process, by the policy in its environment."""

from __future__ import annotations

import os

from . import clients, proxies, trust, variables
from .destinations import Destinations
from .policy import VARIABLE, Policy


def install() -> None:
    """Call it once, before any of the user's code is imported."""
    variables.install()
    if text := os.environ.get(VARIABLE):
        policy = Policy.from_json(text)
        clients.install(Destinations(policy))
        proxies.install(policy)
        trust.install(policy)
