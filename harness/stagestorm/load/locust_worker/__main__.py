import os
import sys

import msgspec

from stagestorm.load.locust_worker.control import Coordinator
from stagestorm.load.locust_worker.locustfile import run_locustfile
from stagestorm.load.locust_worker.pacing import run_share
from stagestorm.load.orders import Script, Share
from stagestorm.processes.fork_server import nurse
from stagestorm.processes.wire import Hello, Setup


def main(control_address: str) -> None:
    coordinator = Coordinator(control_address)
    coordinator.channel.send(Hello(os.getpid()))
    if isinstance(setup := coordinator.channel.wait(), Setup):
        order = msgspec.json.decode(setup.json, type=Share | Script)
        if isinstance(order, Share):
            run_share(order, coordinator)
        else:
            run_locustfile(order, coordinator)
    coordinator.flush()


if sys.argv[1] == "--nursery":
    nurse(sys.argv[2], main)
else:
    main(sys.argv[1])
