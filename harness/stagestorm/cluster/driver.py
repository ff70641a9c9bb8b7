"""The coordinator's side of its Ray driver, which is a process of its own."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from stagestorm.cluster.mailbox import Mailbox, mailbox
from stagestorm.cluster.messages import Deploy, Failed, Survey
from stagestorm.engine.services import answers
from stagestorm.errors import SetupError
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import Child, Supervisor, log_tail, python_module
from stagestorm.processes.wire import frame, messages

_NAME = "ray"
_JOIN_TIMEOUT_S = 90.0
_ON_A_NODE = "Run Stagestorm on one of the cluster's nodes, such as its head."


class Driver:
    def __init__(self, address: str, process: Child, box: Mailbox) -> None:
        self._address = address
        self._process = process
        self._box = box

    async def survey(self) -> Survey:
        """Raises SetupError."""
        await self._process.until_ready(self._box.is_connected, _JOIN_TIMEOUT_S)
        self._heard = messages(self._box.link[0], Survey | Failed)
        word, why = None, f"it did not answer in {_JOIN_TIMEOUT_S:g}s."
        with suppress(TimeoutError):
            word = await asyncio.wait_for(anext(self._heard, None), _JOIN_TIMEOUT_S)
            why = word.why if isinstance(word, Failed) else log_tail(self._process.log)
        if not isinstance(word, Survey):
            raise SetupError(
                f"Could not join the Ray cluster at {self._address}: {why}\n{_ON_A_NODE}"
            )
        if word.host not in {machine.host for machine in word.machines}:
            raise SetupError(f"This machine ({word.host}) is not in the Ray cluster. {_ON_A_NODE}")
        return word

    async def deploy(self, order: Deploy) -> str:
        """Returns only when an agent or the driver ends, with the reason."""
        self._box.link[1].write(frame(order))
        word = await anext(self._heard, None)
        return word.why if word else f"The Ray driver ended.{log_tail(self._process.log)}"


async def address_to_join(given: str) -> str:
    """Any other form would have Ray start a cluster, or run us away from it. Raises SetupError."""
    address = (os.environ.get("RAY_ADDRESS") or given) if given == "auto" else given
    if address == "auto":
        return address
    source = "--ray" if address == given else "RAY_ADDRESS"
    try:
        parsed = Address.parse(address)
    except ValueError:
        parsed = None
    if not parsed or parsed.before or parsed.after:
        raise SetupError(
            f"{source} must be `auto` or the HOST:PORT of a cluster's head, such as "
            f"10.0.0.1:6379, not '{address}'. {_ON_A_NODE}"
        )
    if not await answers(parsed.host, parsed.port):
        raise SetupError(f"Nothing answers at {address}, which {source} names. Is Ray running?")
    return address


@asynccontextmanager
async def start_driver(supervisor: Supervisor, given: str, cpus: int) -> AsyncIterator[Driver]:
    """Yields while it is still joining. Ending it has Ray end all that it placed."""
    address = await address_to_join(given)
    async with mailbox(supervisor, _NAME) as box:
        command = python_module("stagestorm.cluster.ray_driver", box.address, address, str(cpus))
        async with supervisor.start(
            _NAME, command, cwd=supervisor.scratch, grace_s=0, trusted=True
        ) as process:
            yield Driver(address, process, box)
