"""The forward proxy, with real clients, on a machine from which nothing can leave."""

import base64
import hashlib
import http.client
import json
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
import trustme

from company import PASSWORD, company_proxy
from forwarding import forwarding
from mirror import mirror
from namespace import two_machines


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    authority, file = trustme.CA(), str(tmp_path_factory.mktemp("forward") / "ca.pem")
    authority.cert_pem.write_to_path(file)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("api.test", "localhost", "*.vendor.test").configure_cert(tls)
    with two_machines() as (here, there), ExitStack() as stack:
        remote = stack.enter_context(there.serving())
        with here.entered():
            plain, other, secure = (stack.enter_context(mirror(t)) for t in (None, None, tls))
            company = stack.enter_context(company_proxy())
            routes = {
                "api.test:80": plain.server_port,
                "other.test:80": other.server_port,
                "api.test:443": secure.server_port,
                "localhost:8443": secure.server_port,
                "down.test:80": 1,
            }
            proxy = stack.enter_context(
                forwarding(
                    ["*.vendor.test", there.host],
                    routes,
                    file,
                    HTTPS_PROXY=company.url,
                    http_proxy=company.url,
                    NO_PROXY=f"{there.host}/24,fd00:213::/64",
                )
            )
        proxy.env |= {"CURL_CA_BUNDLE": file, "SSL_CERT_FILE": file}
        yield SimpleNamespace(**locals())


@pytest.fixture(autouse=True)
def _inside(lab):
    with lab.here.entered():
        yield


def _curl(proxy, *arguments):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed.")
    command = ["curl", "--silent", "--show-error", "--globoff", *arguments]
    return subprocess.run(command, env=proxy.env, capture_output=True, text=True, timeout=30)


def _login(proxy):
    url = urlsplit(proxy.env["http_proxy"])
    basic = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return {"Proxy-Authorization": f"Basic {basic}"}


def _connection(proxy):
    port = urlsplit(proxy.env["http_proxy"]).port
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30))


def _ask(connection, proxy, url, body=None, **headers):
    connection.request("POST" if body else "GET", url, body, headers | _login(proxy))
    return json.load(connection.getresponse())


@contextmanager
def _raw(proxy, line):
    port, (login,) = urlsplit(proxy.env["http_proxy"]).port, _login(proxy).items()
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
        client.sendall(f"{line} HTTP/1.1\r\nHost: x\r\n{': '.join(login)}\r\n\r\n".encode())
        with client.makefile("rb") as answer:
            yield client, answer


@pytest.mark.parametrize(
    "origin", ["http://api.test", "https://api.test", "https://localhost:8443"]
)
def test_a_routed_server_gets_the_request_as_it_would_with_no_proxy(lab, origin):
    seen = json.loads(_curl(lab.proxy, f"{origin}/a%2Fb//c?q=1").stdout)
    assert seen["path"] == "/a%2Fb//c?q=1"
    assert list(seen["headers"]) == ["Host", "User-Agent", "Accept"]
    assert seen["headers"]["Host"] == urlsplit(origin).netloc
    assert lab.proxy.noted("api.test") == []


def test_only_loopback_without_a_route_is_exempt(lab):
    assert lab.proxy.env["no_proxy"] == lab.proxy.env["NO_PROXY"] == "127.0.0.1"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_host_that_is_not_allowed_is_refused_though_the_user_exempts_it(lab, scheme):
    before, url = lab.remote.accepted, f"{scheme}://[{lab.there.host6}]:{lab.remote.port}/"
    done = _curl(lab.proxy, "--fail", url)
    assert "403" in done.stderr
    (note,) = lab.proxy.noted(lab.there.host6)
    assert (note.port, note.fate) == (lab.remote.port, "refused")
    assert note.program.startswith("curl/")
    assert lab.remote.accepted == before


def test_a_refusal_reaches_a_client_that_is_still_sending(lab):
    with _connection(lab.proxy) as connection:
        connection.request("POST", "http://paid.test/", bytes(8 << 20), _login(lab.proxy))
        answer = connection.getresponse()
        assert answer.status == 403
        assert b"paid.test:80" in answer.read()
    assert not [asked for asked in lab.company.asked if "paid.test" in asked]


def test_an_allowed_host_that_the_user_exempts_is_reached_directly_and_noted_once(lab):
    url = f"http://{lab.there.host}:{lab.remote.port}/direct"
    assert [_curl(lab.proxy, url).stdout for _ in range(2)] == ['{"ok": true}'] * 2
    assert [note.fate for note in lab.proxy.noted(lab.there.host)] == ["allowed"]
    assert not [asked for asked in lab.company.asked if lab.there.host in asked]


def test_an_allowed_host_is_reached_through_the_users_proxy(lab):
    plain, secure = (f"a.vendor.test:{s.server_port}" for s in (lab.plain, lab.secure))
    for url in (f"http://{plain}/x", f"https://{secure}/x"):
        assert json.loads(_curl(lab.proxy, url).stdout)["path"] == "/x"
    assert lab.company.asked[-2:] == [f"GET http://{plain}/x", f"CONNECT {secure}"]


def test_loopback_never_goes_to_the_users_proxy(lab):
    before = len(lab.company.asked)
    assert _curl(lab.proxy, "--fail", f"http://localhost:{lab.plain.server_port}/").returncode == 0
    assert len(lab.company.asked) == before


def test_the_users_proxy_is_named_when_it_refuses_but_not_when_the_server_is_down(lab):
    assert "502" in _curl(lab.proxy, "https://banned.vendor.test/").stderr
    assert [(note.fate, note.why) for note in lab.proxy.noted("banned.vendor.test")][1:] == [
        (
            "blocked",
            f"the proxy in HTTPS_PROXY ({lab.company.address}) refused the connection (status 403)",
        )
    ]
    assert "reset" in _curl(lab.proxy, "https://down.vendor.test:1/").stderr
    assert [note.fate for note in lab.proxy.noted("down.vendor.test")] == ["allowed"]


def test_a_wrong_password_for_the_users_proxy_is_told_of_in_plain_http_too(lab):
    with forwarding(["*"], all_proxy=f"ann:wrong@{lab.company.address}") as proxy:
        done = _curl(proxy, "--write-out", "%{http_code}", "http://a.vendor.test/")
        why = proxy.noted("a.vendor.test")[-1].why
    assert why.endswith("did not accept its user and password (status 407)")
    assert done.stdout == f"{why}\n502"


def test_one_connection_serves_several_servers_and_keeps_to_each(lab):
    hosts = ["api.test", "api.test", "other.test", "api.test"]
    with _connection(lab.proxy) as connection:
        # An upgrade that is declined leaves it HTTP.
        seen = [_ask(connection, lab.proxy, f"http://{host}", Upgrade="h2c") for host in hosts]
        connection.request("GET", "http://later.test/", headers=_login(lab.proxy))
        with connection.getresponse() as answer:
            assert answer.status == 403
    ports = [server.server_port for server in (lab.plain, lab.plain, lab.other, lab.plain)]
    assert [(one["port"], one["path"]) for one in seen] == [(port, "/") for port in ports]
    assert seen[0]["client"] == seen[1]["client"]


def test_bodies_arrive_byte_for_byte(lab):
    large = bytes(range(256)) * 20_000
    with _connection(lab.proxy) as connection:
        for body, sent in [(large, large), ([b"ab", b"c"], b"2\r\nab\r\n1\r\nc\r\n\r\n")] * 2:
            seen = _ask(connection, lab.proxy, "http://api.test/", body)
            assert seen["body"] == hashlib.sha256(sent).hexdigest()


def test_an_https_url_that_is_sent_in_the_clear_goes_on_over_tls(lab):
    with _connection(lab.proxy) as connection:
        assert _ask(connection, lab.proxy, "https://api.test/")["port"] == lab.secure.server_port


def test_a_stream_is_not_held_back_and_the_server_sees_the_client_hang_up(lab):
    with _raw(lab.proxy, "GET http://api.test/stream") as (_, answer):
        assert answer.read(24) == b"HTTP/1.1 200 OK\r\n\r\nfirst"
    assert lab.plain.hung_up.wait(30)


def test_an_upgraded_connection_carries_anything_and_can_be_half_closed(lab):
    with _raw(lab.proxy, "GET http://api.test/upgrade") as (client, answer):
        assert b" 101 " in b"".join(iter(answer.readline, b"\r\n"))
        client.sendall(b"\0not http")
        client.shutdown(socket.SHUT_WR)
        assert answer.read() == b"\0NOT HTTP"


@pytest.mark.parametrize(
    "line", ["GET http://down.test/", "CONNECT down.test:80", "GET http://api.test/reset"]
)
def test_a_refused_or_reset_connection_is_a_reset_and_no_answer(lab, line):
    with _raw(lab.proxy, line) as (_, answer), pytest.raises(ConnectionResetError):
        answer.read()


@pytest.mark.parametrize("line", ["GET /", "CONNECT api.test", "GET http://api.test:x/"])
def test_a_request_that_names_no_server_is_told_so(lab, line):
    with _raw(lab.proxy, line) as (_, answer):
        assert answer.readline().startswith(b"HTTP/1.1 400 A proxy needs")


@pytest.mark.parametrize("login", [None, "Basic aHR0cDp3cm9uZw==", "Basic ?", "Basic"])
def test_a_stranger_can_neither_use_it_nor_stop_the_run(lab, login):
    for url in ("http://api.test/", "http://stranger.test/"):
        with _connection(lab.proxy) as connection:
            connection.request("GET", url, headers={"Proxy-Authorization": login} if login else {})
            with connection.getresponse() as answer:
                assert answer.status == 407
    assert lab.proxy.noted("stranger.test") == []


def test_no_secret_is_on_a_command_line_or_in_the_users_environment(lab):
    lines = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert f"{sys.executable} -P -m stagestorm.outbound.forward_server" in lines
    assert PASSWORD[-4:] not in json.dumps(lab.proxy.env)


_GRPC = """
import grpc, sys
from concurrent.futures import ThreadPoolExecutor

server = grpc.server(ThreadPoolExecutor())
echo = {"Say": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", echo)])
server.add_insecure_port("127.0.0.1:50051")
server.start()
for target in sys.argv[1:]:
    with grpc.insecure_channel(target) as channel:
        try:
            print(channel.unary_unary("/Echo/Say")(b"heard", timeout=30).decode())
        except grpc.RpcError as error:
            print(error.code().name)
server.stop(None)
"""


def test_grpc_is_routed_and_refused():
    routes = {"vectors.test:443": 50051, "localhost:6334": 50051}
    with forwarding(routes=routes, no_grpc_proxy="paid.test") as proxy:
        command = [sys.executable, "-c", _GRPC, "vectors.test", "localhost:6334", "paid.test:443"]
        done = subprocess.run(command, env=proxy.env, capture_output=True, text=True, timeout=60)
        assert done.stdout.split() == ["heard", "heard", "UNAVAILABLE"], done.stderr
        assert [note.fate for note in proxy.noted("paid.test")] == ["refused"]
