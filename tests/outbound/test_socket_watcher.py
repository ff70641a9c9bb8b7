"""The socket watcher reports our processes' connections, however short, and nobody else's."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, asynccontextmanager, closing, suppress

import psutil
import pytest

from namespace import two_machines
from processes import wait_until
from stagestorm.outbound import socket_watcher
from stagestorm.outbound.socket_table import SeenConnection, open_table
from stagestorm.outbound.socket_watcher import SocketWatcher
from stagestorm.processes import sock_diag
from stagestorm.processes.tree import MARK_VARIABLE, ProcessTree


class Shell:
    """A bash that leads a process tree, and runs what it is told."""

    def __init__(self):
        mark = os.urandom(8).hex()
        self._process = subprocess.Popen(
            ["bash"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ["PATH"], MARK_VARIABLE: mark},
            start_new_session=True,
            text=True,
        )
        self.pid = self._process.pid
        self.tree = ProcessTree(self.pid, psutil.Process(self.pid).create_time(), mark)

    def tell(self, line):
        print(line, file=self._process.stdin, flush=True)

    def read_line(self):
        return self._process.stdout.readline().strip()

    def run(self, line):
        self.tell(f"{line}; echo")
        self.read_line()

    def hold(self, host, port):
        self.run(f"exec {{held}}<>/dev/tcp/{host}/{port}")

    def serve(self, host):
        """It accepts one connection, stays until it is ended, and gives its port."""
        program = (
            f"import socket as s, time; a = s.create_server(('{host}', 0));"
            " print(a.getsockname()[1], flush=True); b = a.accept();"
            " b[0].send(b'!'); time.sleep(99)"
        )
        self.tell(f'{sys.executable} -IS -c "{program}" &')
        return int(self.read_line())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self.tree.end(0)
        self._process.__exit__(None, None, None)


class Scene:
    def __init__(self, stack):
        self.here, self.there = stack.enter_context(two_machines())
        self.server = stack.enter_context(self.there.serving())
        stack.enter_context(self.here.entered())
        self.ours, self.outsider = stack.enter_context(Shell()), stack.enter_context(Shell())
        self.trees, self.seen, self.expected = [self.ours.tree], [], set()
        self.watcher = SocketWatcher(
            lambda: self.trees, self.seen.append, lambda *peer: peer in self.expected
        )
        self.peer = self.there.host, self.server.port
        self.touch = f": <>/dev/tcp/{self.there.host}/{self.server.port}"
        self.sent = 0

    def look(self):
        asyncio.run(self.watcher.look())
        return [each[:2] for each in self.seen]

    @asynccontextmanager
    async def watching(self):
        task = asyncio.create_task(self.watcher.run())
        await asyncio.sleep(0)
        try:
            yield
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    def during(self, line):
        async def send():
            self.sent += 1
            await asyncio.to_thread(self.ours.run, line)

        async def main():
            async with self.watching():
                await self.watcher.during(send)

        asyncio.run(main())

    def watch(self, act, until):
        async def main():
            async with self.watching():
                await asyncio.to_thread(act)
                await asyncio.to_thread(wait_until, until, 30)

        asyncio.run(main())


@pytest.fixture
def scene():
    with ExitStack() as stack:
        yield Scene(stack)


@pytest.fixture(params=["sock_diag", "psutil"])
def either(request, scene, monkeypatch):
    if request.param == "psutil":
        monkeypatch.setattr(sock_diag, "_NETLINK_SOCK_DIAG", 31)
    return scene


@pytest.fixture
def too_short(monkeypatch):
    """No look is quick enough to find a connection open."""
    monkeypatch.setattr(sock_diag, "connections", lambda loopback: [])


def test_each_peer_is_reported_once_with_its_process(either):
    there, port = either.there, either.server.port
    with either.here.serving() as local:
        for host in (there.host, there.host, f"::ffff:{there.host}", there.host6):
            either.ours.hold(host, port)
        either.ours.hold("127.0.0.1", local.port)
        either.look()
        either.look()
    peers = [(there.host, port), ("127.0.0.1", local.port), (there.host6, port)]
    assert sorted(either.seen) == [SeenConnection(*peer, either.ours.pid, "bash") for peer in peers]


def test_a_connection_that_is_never_answered_is_reported(either):
    nobody = "10.213.0.99"
    either.here.run("ip", "neighbour", "add", nobody, "lladdr", "02:00:00:00:00:99", "dev", "wire")
    either.watch(lambda: either.ours.tell(f": <>/dev/tcp/{nobody}/5432"), lambda: either.seen)
    assert either.look() == [(nobody, 5432)]


@pytest.mark.parametrize(
    "start", ["bash", "env -i bash", "setsid -f bash", "setsid -w env -i bash"]
)
def test_a_descendant_is_in_the_tree(either, start):
    script = f"exec 3<>/dev/tcp/{either.there.host}/{either.server.port}; echo $$; sleep 99; :"
    either.ours.tell(f"{start} -c '{script}' < /dev/null &")
    assert int(either.ours.read_line()) != either.ours.pid
    assert either.look() == [either.peer]


def test_the_connections_of_outsiders_and_of_the_coordinator_are_not_reported(either):
    either.outsider.hold(*either.peer)
    with socket.create_connection(either.peer):
        assert either.look() == either.look() == []
        either.ours.hold(*either.peer)
        either.look()
    assert [each.pid for each in either.seen] == [either.ours.pid]


def test_a_tree_that_is_added_later_is_searched_too(either):
    async def main():
        async with either.watching():
            for _ in range(3):
                await either.watcher.look()
            assert either.seen == []
            either.trees.append(either.outsider.tree)
            await asyncio.to_thread(wait_until, lambda: either.seen, 30)

    either.outsider.hold(*either.peer)
    asyncio.run(main())
    assert [each.pid for each in either.seen] == [either.outsider.pid]


def test_an_accepted_connection_is_not_reported(either):
    port = either.ours.serve(either.here.host)
    with either.there.entered(), socket.create_connection((either.here.host, port)) as client:
        assert client.recv(1)
        with either.here.entered():
            assert either.look() == []


def test_a_server_is_foreign_unless_it_is_the_trees_or_the_coordinators(either):
    def is_foreign(address, port):
        return asyncio.run(either.watcher.is_foreign_server(address, port))

    theirs = either.outsider.serve("127.0.0.1")
    assert is_foreign("127.0.0.1", theirs)
    assert is_foreign("localhost", theirs)
    assert not is_foreign("127.0.0.2", theirs)
    assert not is_foreign("127.0.0.1", 9)
    assert is_foreign("127.0.0.2", either.outsider.serve("0.0.0.0"))
    assert not is_foreign("127.0.0.1", either.ours.serve("0.0.0.0"))
    with either.here.serving() as coordinators:
        assert not is_foreign("::1", coordinators.port)


def test_short_connections_are_caught_when_they_go_on(scene):
    loop = f"while sleep 0.01; do read -t 0.001 <>/dev/tcp/{scene.there.host}/{scene.server.port}"
    scene.watch(lambda: scene.ours.tell(f"{loop}; done"), lambda: scene.seen)
    assert scene.seen == [SeenConnection(*scene.peer, scene.ours.pid, "bash")]


@pytest.mark.usefixtures("too_short")
def test_only_outgoing_connections_to_elsewhere_are_unexplained(scene):
    def act():
        with scene.here.serving(http=False) as local:
            for host in ("127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"):
                socket.create_connection((host, local.port)).close()
            with (
                scene.there.entered(),
                socket.create_connection((scene.here.host, local.port)) as c,
            ):
                c.recv(1)
            time.sleep(0.1)
        for family in (socket.AF_INET, socket.AF_INET6):
            socket.socket(family).close()
        for host in (scene.there.host, f"::ffff:{scene.there.host}", scene.there.host6):
            scene.outsider.run(f": <>/dev/tcp/{host}/{scene.server.port}")

    scene.watch(act, lambda: len(scene.watcher.unexplained) >= 3)
    peers = sorted(each[:2] for each in scene.watcher.unexplained)
    assert peers == [scene.peer, scene.peer, (scene.there.host6, scene.server.port)]
    assert scene.seen == []


def test_a_connection_that_was_seen_to_be_an_outsiders_is_not_unexplained(scene):
    async def main():
        async with scene.watching():
            await scene.watcher.look()
            await scene.watcher.look()
            scene.outsider.run(f"exec {{held}}>&-; : <>/dev/tcp/{scene.there.host}/9")
            await asyncio.to_thread(wait_until, lambda: scene.watcher.unexplained, 30)
            await asyncio.sleep(0.1)

    scene.outsider.hold(*scene.peer)
    asyncio.run(main())
    assert [each[:2] for each in scene.watcher.unexplained] == [(scene.there.host, 0)]


def test_an_outsiders_socket_is_remembered_until_its_closing_is_read(scene):
    scene.outsider.hold(*scene.peer)
    with closing(open_table(lambda: scene.trees)) as table:
        for _ in range(2):
            table.look((), loopback=True)
        scene.outsider.run("exec {held}>&-")
        wait_until(lambda: not sock_diag.connections(loopback=False), 30)
        table.look((), loopback=True)
        table.wait(30)
        assert table.closed_unseen() == []


@pytest.mark.parametrize(("port", "round_trips_s"), [(None, (1e-6, 1)), (9, (0, 0))])
def test_a_closing_tells_how_far_away_its_peer_is(scene, port, round_trips_s):
    with closing(open_table(list)) as table:
        scene.outsider.run(f": <>/dev/tcp/{scene.there.host}/{port or scene.server.port}")
        (((address, _), round_trip_s),) = wait_until(table.closed_unseen, 30)
    assert address == scene.there.host
    assert round_trips_s[0] <= round_trip_s <= round_trips_s[1]


def test_looks_are_rationed_where_loopback_connections_keep_coming(scene, monkeypatch):
    def slow(loopback):
        looks.append(loopback)
        until = time.thread_time() + 0.2 * loopback
        while time.thread_time() < until:
            pass
        return []

    def connect():
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", 9))
        return looks.count(False) > 5

    looks = []
    monkeypatch.setattr(sock_diag, "connections", slow)
    scene.watch(lambda: None, connect)
    assert looks.count(True) == 1


def test_a_request_that_connects_nowhere_is_sent_once(scene):
    scene.during(":")
    assert (scene.sent, scene.seen) == (1, [])


def test_a_request_whose_connection_is_seen_is_sent_once(scene):
    scene.during(f"exec 3<>/dev/tcp/{scene.there.host}/{scene.server.port}")
    assert (scene.sent, scene.seen) == (1, [SeenConnection(*scene.peer, scene.ours.pid, "bash")])


@pytest.mark.usefixtures("too_short")
def test_a_request_whose_connection_is_expected_is_sent_once(scene):
    scene.expected.add(scene.peer)
    scene.during(scene.touch)
    assert (scene.sent, scene.seen) == (1, [])


@pytest.mark.usefixtures("too_short")
def test_unseen_connections_that_follow_every_repeat_are_the_targets(scene, monkeypatch):
    monkeypatch.setattr(socket_watcher, "_PAUSE", (0.5, 0.5))
    monkeypatch.setattr(socket_watcher, "_SETTLE_S", 0.2)
    scene.during(f"{scene.touch}; : <>/dev/tcp/{scene.there.host6}/9")
    refused = SeenConnection(scene.there.host6, 0, None, None)
    assert (scene.sent, scene.seen) == (4, [SeenConnection(*scene.peer, None, None), refused])


@pytest.mark.usefixtures("too_short")
def test_an_unseen_connection_that_is_not_repeated_is_not_reported(scene):
    scene.during(f'[ "$done" ] || {scene.touch}; done=1')
    assert scene.sent <= 2
    assert scene.seen == []


@pytest.mark.usefixtures("too_short")
def test_unseen_connections_that_go_on_in_the_pauses_are_not_reported(scene):
    scene.outsider.tell(f"while sleep 0.01; do {scene.touch}; done")
    scene.during("sleep 0.05")
    assert scene.watcher.unexplained
    assert scene.seen == []


@pytest.mark.parametrize(
    ("seen_at", "ended_at", "needed_s"),
    [
        ([0, 1, 2, 3], 4, 36),
        ([0, 0.01, 0.02, 0.03], 4, float("inf")),
        ([0, 0.01, 1, 1.01, 2, 3], 4, 36),
        ([n / 100 for n in range(6001)], 60, 1.75),
    ],
)
def test_the_silence_that_rules_out_an_outsider(seen_at, ended_at, needed_s):
    assert socket_watcher._silence_needed_s(seen_at, ended_at) == pytest.approx(needed_s, rel=0.01)


@pytest.mark.usefixtures("too_short")
def test_after_the_run_a_peer_that_fell_silent_is_the_targets(scene, monkeypatch):
    monkeypatch.setattr(socket_watcher, "_BURST_S", 0.01)
    monkeypatch.setattr(socket_watcher, "_MAX_SILENCE_S", 60)
    host, host6, port = scene.there.host, scene.there.host6, scene.server.port
    rare, once = f": <>/dev/tcp/{host6}/9", f": <>/dev/tcp/{host}/9"

    async def main():
        async with scene.watching():
            scene.outsider.tell(f"while sleep 0.02; do : <>/dev/tcp/{host6}/{port}; done")
            steady = f"for _ in {{1..30}}; do {scene.touch}; sleep 0.02; done"
            await asyncio.to_thread(scene.ours.run, f"{rare}; {once}; {steady}; {rare}")
            return await scene.watcher.after_the_run()

    assert asyncio.run(main()) == [SeenConnection(host6, 0, None, None)]
    assert scene.seen == [SeenConnection(*scene.peer, None, None)]


def test_a_peer_that_recurs_is_polled_fast_until_its_owner_is_seen(scene, monkeypatch):
    monkeypatch.setattr(socket_watcher, "_FAST_POLL_S", 0)
    watcher, intervals_s = scene.watcher, []
    with closing(open_table(list)) as table:
        for count in (1, 2):
            scene.outsider.run(scene.touch)
            wait_until(
                lambda n=count: watcher._read_closings(table) or len(watcher.unexplained) == n, 30
            )
            intervals_s.append(watcher._fast_interval_s(table))
        scene.outsider.hold(*scene.peer)
        for _ in range(2):
            table.look((), loopback=False)
        intervals_s.append(watcher._fast_interval_s(table))
    assert [each < 1 for each in intervals_s] == [False, True, False]
