import asyncio
import base64
import socket

import pytest

from stagestorm.outbound.company_proxy import CompanyProxy, CompanyProxyError, proxy_for


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_exempt"),
    [
        ("", "example.com", False),
        ("", "localhost", True),
        ("", "127.0.0.2", True),
        ("*", "example.com", True),
        ("a.org, Example.COM", "api.example.com.", True),
        (".example.com", "example.com", True),
        ("*.example.com", "api.example.com", True),
        ("example.com", "notexample.com", False),
        ("example.com:443", "example.com", True),
        ("example.com:80", "example.com", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("10.0.0.0/8", "example.com", False),
        ("fd00::/8", "fd00::1", True),
        ("[fd00::1]:443", "fd00::1", True),
        (".,,<local>", "example.com", False),
    ],
)
def test_no_proxy(no_proxy, host, is_exempt):
    assert (proxy_for("https", host, 443, {"https": "p", "no": no_proxy}) is None) == is_exempt


@pytest.mark.parametrize(
    ("scheme", "own", "chosen"),
    [
        ("https", ["https", "all"], "HTTPS_PROXY"),
        ("https", ["http", "all"], "ALL_PROXY"),
        ("https", ["http"], None),
        ("grpc", ["http"], "HTTP_PROXY"),
        ("grpc", ["all"], None),
    ],
)
def test_the_variable_is_the_one_that_the_client_would_obey(scheme, own, chosen):
    proxy = proxy_for(scheme, "example.com", 443, dict.fromkeys(own, "p"))
    assert (proxy and proxy.variable) == chosen


@pytest.mark.parametrize("password", ["a%23b%40c%2Fd", "a#b@c/d"])
def test_a_password_is_sent_whole_and_never_shown(password):
    proxy = CompanyProxy("HTTPS_PROXY", f"http://ann:{password}@proxy.corp:3128/")
    assert proxy.headers == [(b"Proxy-Authorization", b"Basic " + base64.b64encode(b"ann:a#b@c/d"))]
    assert str(proxy) == repr(proxy) == "the proxy in HTTPS_PROXY (proxy.corp:3128)"


def _tunnel(answer):
    """What the tunnel carries first, if the proxy sends `answer` and hangs up."""

    async def proxy(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async def main():
        async with await asyncio.start_server(proxy, "127.0.0.1", 0) as server:
            url = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            with await CompanyProxy("HTTPS_PROXY", url).tunnel("db.test", 5432) as tunnel:
                tunnel.setblocking(True)
                return tunnel.recv(5, socket.MSG_WAITALL)

    return asyncio.run(main())


def test_a_server_that_speaks_first_loses_nothing():
    assert _tunnel(b"HTTP/1.0 200 OK\r\nVia: corp\r\n\r\nhello") == b"hello"


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 200", b"SSH-2.0\r\n\r\n"])
def test_what_is_no_proxy_is_named(answer):
    with pytest.raises(CompanyProxyError, match=r"HTTPS_PROXY .* gave no HTTP answer"):
        _tunnel(answer)
