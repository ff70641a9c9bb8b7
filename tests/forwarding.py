"""A forward proxy for a test that is not itself async."""

import asyncio
import json
import os
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from stagestorm.outbound.forward import forward_proxy
from stagestorm.outbound.inprocess.policy import Attempt, Policy
from stagestorm.processes.supervisor import Supervisor


@dataclass
class Forwarding:
    policy: Policy
    env: dict
    """A whole environment."""

    def noted(self, host):
        lines = Path(self.policy.journal).read_text().splitlines()
        return [note for line in lines if (note := Attempt(*json.loads(line))).host == host]


@contextmanager
def forwarding(allowed=(), routes=None, authority=None, **own):
    """`own` are the user's own proxy variables."""
    environ = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | own
    stack = AsyncExitStack()
    with Supervisor() as supervisor, asyncio.Runner() as runner:
        (journal := supervisor.scratch / "journal").touch()
        policy = Policy(list(allowed), routes or {}, str(journal), authority)
        starting = forward_proxy(supervisor, policy, environ)
        added, process = runner.run(stack.enter_async_context(starting))
        try:
            yield Forwarding(policy, environ | added)
        finally:
            runner.run(stack.aclose())
        assert process.log.read_text() == ""
