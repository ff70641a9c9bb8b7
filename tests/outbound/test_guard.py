"""The guard around real clients, between two network namespaces."""

import asyncio
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from namespace import two_machines
from stagestorm.errors import SetupError
from stagestorm.hosts import endpoint
from stagestorm.outbound.guard import guarding
from stagestorm.processes.supervisor import Supervisor

APP = Path(__file__).with_name("clients_app.py")
PORTS = range(8000, 8014)


@pytest.fixture
def machines(tmp_path):
    with two_machines() as (here, there), here.entered():
        hosts = f"127.0.0.1 localhost mine.test\n{there.host} api.test\n{there.host} cdn.test\n"
        (tmp_path / "hosts").write_text(hosts)
        here.prefix = here.prefix_with_hosts(tmp_path / "hosts")
        yield here, there


def guarded(here, *command, routes=None, env=None, **rules):
    """What the command printed, and whom it called."""

    async def run():
        with Supervisor() as supervisor:
            async with guarding(supervisor, **rules) as guard:
                given = {**os.environ, **await guard.open(routes or {}), **(env or {})}
                async with supervisor.start("app", [*here.prefix, *command], env=given) as app:
                    assert await app.wait(120)
                await guard.look()
                return app.log.read_text(), guard.contacts

    return asyncio.run(run())


def python(code):
    return sys.executable, "-c", code


def line_of(text):
    (number,) = (n for n, line in enumerate(APP.read_text().splitlines(), 1) if text in line)
    return f"{APP.name}:{number}"


def test_every_client_is_refused_allowed_or_routed_by_its_host(machines):
    here, there = machines
    refused = [there.host, f"[{there.host6}]", "unknown.test"]
    with ExitStack() as stack:
        servers = [stack.enter_context(there.serving(port)) for port in PORTS]
        local = stack.enter_context(here.serving())
        routes = {endpoint("paid.test", port): local.port for port in PORTS}
        command = sys.executable, APP, str(PORTS[0]), *refused, "paid.test", "api.test"
        printed, contacts = guarded(here, *command, routes=routes, allowed=["api.*"])

    through = json.loads(printed.splitlines()[-1])
    right = dict.fromkeys(refused, False) | {"paid.test": True, "api.test": True}
    assert len(through) == len(PORTS)
    # The forward proxy does not see the test's own names, so curl finds no api.test.
    assert through == dict.fromkeys(through, right) | {"with_curl": right | {"api.test": False}}
    assert [server.accepted for server in servers] == [1] * (len(PORTS) - 1) + [0]
    assert local.accepted == len(PORTS)

    port_of = dict(zip(through, PORTS, strict=True))
    for host in refused:
        callers = {o.port: o.caller for o in contacts.violations if o.host == host.strip("[]")}
        assert set(callers) == set(PORTS)
        assert callers[port_of["with_curl"]].startswith("curl")
        for client, call in {
            "with_requests": "requests.get",
            "with_gevent": "gevent.socket.create_connection",
            "with_httpx uvloop": "await client.get",
            "with_aiohttp asyncio": "await session.get",
            "with_aiohttp uvloop": "await session.get",
            "with_openai uvloop": "completions.create",
        }.items():
            assert callers[port_of[client]].endswith(line_of(call)), (host, client)
    assert not any(violation.escaped for violation in contacts.violations)


def test_another_name_for_an_allowed_address_is_not_allowed(machines):
    here, there = machines
    code = "import socket\nfor h in 'api.test', 'cdn.test': socket.create_connection((h, 8000))"
    with there.serving(8000) as server:
        _, contacts = guarded(here, *python(code), allowed=["API.test"])
    assert ([violation.host for violation in contacts.violations], server.accepted) == (
        ["cdn.test"],
        1,
    )


def test_a_routed_name_has_its_own_address_if_it_is_allowed_and_that_tells_it_apart(machines):
    here, there = machines
    code = """
import pickle, socket
pickle.dumps(socket.gethostbyname)
for host in "api.test", "cdn.test", "api.test", "nowhere.test":
    print(socket.getaddrinfo(host, 443, socket.AF_INET)[0][4][0])
    with socket.create_connection((host, 443)) as connection:
        print(connection.getpeername()[1])
"""
    with here.serving() as api, here.serving() as cdn:
        routes = {"api.test:443": api.port, "cdn.test:443": cdn.port, "nowhere.test:443": cdn.port}
        printed, contacts = guarded(here, *python(code), routes=routes, allowed=["*.test"])
    assert printed.split()[::2] == [there.host, "239.83.0.1", there.host, "239.83.0.2"]
    assert list(map(int, printed.split()[1::2])) == [api.port, cdn.port] * 2
    assert [contact for contact in contacts.reportable if contact.port == 443] == []


def test_what_stays_on_this_machine_is_no_violation(machines):
    here, there = machines
    code = f"""
import contextlib, socket
with contextlib.suppress(OSError):
    socket.gethostbyname(socket.gethostname())
with contextlib.suppress(OSError):
    socket.gethostbyname(socket.getfqdn())
with socket.socket(type=socket.SOCK_DGRAM) as own_address:
    own_address.connect(("{there.host}", 80))
    print(own_address.getsockname()[0])
with socket.create_server(("127.0.0.1", 0)) as own_server:
    socket.create_connection(own_server.getsockname())
with contextlib.suppress(OSError):
    socket.create_connection(("localhost", 1))
for host in "mine.test", "0.0.0.0":
    socket.create_connection((host, 8000))
"""
    with here.serving(8000) as server:
        printed, contacts = guarded(here, *python(code))
        assert (printed.strip(), contacts.violations, server.accepted) == (here.host, [], 2)


@pytest.mark.parametrize("hostname", ["api", "api.corp.test"])
def test_a_name_that_only_begins_like_the_hostname_is_not_looked_up(machines, tmp_path, hostname):
    here, _ = machines
    with (tmp_path / "hosts").open("a") as hosts:
        hosts.write(f"{here.host} api.corp.test api\n")
    code = f"""
import contextlib, socket
socket.sethostname("{hostname}")
for name in "api", "api.corp.test", "api.test":
    with contextlib.suppress(socket.gaierror):
        print(socket.gethostbyname(name))
"""
    printed, contacts = guarded(here, "unshare", "--uts", *python(code))
    assert printed.split() == [here.host, here.host]
    assert [violation.host for violation in contacts.violations] == ["api.test"]


@pytest.mark.parametrize(
    "send",
    [
        "s.sendto(b'x', to)",
        "s.connect(to); s.send(b'x')",
        "import uvloop; loop = uvloop.Loop(); "
        "loop.run_until_complete(loop.create_datagram_endpoint(object, remote_addr=to))",
    ],
)
def test_a_datagram_is_refused(machines, send):
    here, there = machines
    code = f"import socket; s = socket.socket(type=2); to = ('{there.host}', 8125); {send}"
    printed, contacts = guarded(here, *python(code))
    assert "ConnectionRefusedError" in printed
    assert [(violation.host, violation.port) for violation in contacts.violations] == [
        (there.host, 8125)
    ]


def test_an_expected_refusal_is_still_refused(machines):
    here, there = machines
    code = "import socket; socket.create_connection(('cdn.test', 8000))"
    with there.serving(8000) as server:
        printed, contacts = guarded(here, *python(code), expected=["*.test"])
    assert "Stagestorm refused a call to cdn.test" in printed
    assert (contacts.violations, server.accepted, contacts.violated.is_set()) == ([], 0, False)
    assert [(contact.host, contact.fate) for contact in contacts.reportable] == [
        ("cdn.test", "expected")
    ]


def test_the_apps_own_sitecustomize_still_runs(machines, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("OWN = True\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sitecustomize as s, socket; print(s.OWN); socket.gethostbyname('api.test')"
    printed, contacts = guarded(machines[0], *python(code))
    assert "True" in printed.split()
    assert [violation.host for violation in contacts.violations] == ["api.test"]


def test_a_violation_ends_a_set_up_that_would_retry_for_ever(machines):
    here, _ = machines
    code = (
        "import socket, time\nwhile socket.socket().connect_ex(('10.213.0.2', 443)): time.sleep(1)"
    )

    async def set_up():
        with Supervisor() as supervisor:
            async with guarding(supervisor) as guard, guard.before_load():
                env = {**os.environ, **await guard.open()}
                async with supervisor.start("app", [*here.prefix, *python(code)], env=env) as app:
                    await app.wait(120)

    with pytest.raises(SetupError) as stopped:
        asyncio.run(set_up())
    assert stopped.value.outbound
    for part in ("10.213.0.2:443", "--allow-host 10.213.0.2", 'replaces: "https://10.213.0.2"'):
        assert part in str(stopped.value)
