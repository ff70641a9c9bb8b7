import os
import socket
import subprocess
import sys
import time

import msgspec

from stagestorm.load.control import LoadShare
from stagestorm.outcomes import Outcome
from stagestorm.plan.schedule import Schedule, Segment
from stagestorm.processes import wire

FORK_FROM_A_THREAD = """
import os, sys, threading, warnings
from gevent import monkey
from stagestorm.load.worker import main

def fork():
    if not (pid := os.fork()):
        main(sys.argv[1])
        os._exit(0)
    os.waitpid(pid, 0)

assert not monkey.is_anything_patched()
warnings.simplefilter("ignore", DeprecationWarning)
threading.Thread(target=fork).start()
"""


def test_the_worker_imports_no_library_for_plans_or_tables():
    code = "import sys, stagestorm.load.worker; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyarrow", "pandas", "pydantic", "ruamel.yaml", "rich", "aiohttp"} & set(imported)


def test_an_unpatched_fork_sends_its_share(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    share = LoadShare(Schedule((Segment(0, 0.5, 40, 40),), "uniform"), 30, ["actor"])
    with (
        socket.create_server("control", family=socket.AF_UNIX) as coordinator,
        socket.create_server("actor", family=socket.AF_UNIX) as actor,
        subprocess.Popen(
            [sys.executable, "-c", FORK_FROM_A_THREAD, "control"],
            env={**os.environ, "LOCUST_SKIP_MONKEY_PATCH": "1"},
        ),
    ):
        coordinator.settimeout(60)
        with coordinator.accept()[0] as connection:
            control = wire.Channel(connection, wire.Control)
            assert isinstance(control.wait(), wire.Hello)
            control.send(wire.Setup(msgspec.json.encode(share).decode()))
            assert isinstance(control.wait(), wire.Ready)
            control.send(wire.Start(time.monotonic()))
            with actor.accept()[0] as requests:
                channel, messages = wire.Channel(requests, list[wire.Request]), []
                while not control.closed:
                    for request in (request for batch in channel.receive() for request in batch):
                        now = time.monotonic()
                        channel.send(wire.Reply(request.id, Outcome.OK, now, now))
                    messages += control.receive()
                    time.sleep(0.01)
    *progress, done = messages
    rows = [(row.id, row.outcome) for message in progress for row in message.rows]
    assert rows == [(request, Outcome.OK) for request in range(20)]
    assert isinstance(done, wire.Done)
