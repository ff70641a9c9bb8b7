"""What the HTTP proxy does with a client's TLS, and with a company's proxy."""

import http.client
import json
import socket
import ssl
import time
from contextlib import suppress

import pytest
import trustme

from company import company_proxy
from faults.http.proxy import JSON, Api, answering, reply, running
from faults.http.servers import COMPANY, secure
from faults.sockets import echo, read_to_the_end
from stagestorm.faults.http.upstream import Certificate
from stagestorm.outbound.authority import Authority
from stagestorm.record.fault_problems import (
    CertificateRejected,
    CertificateUntrusted,
    UpstreamProxyFailed,
)

HOSTS = ["localhost", "api.corp.test", "banned.corp.test"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tls")


@pytest.fixture(scope="module")
def authority(folder):
    return Authority(folder, folder)


@pytest.fixture(scope="module")
def proxy(folder):
    COMPANY.cert_pem.write_to_path(folder / "company.pem")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REQUESTS_CA_BUNDLE", str(folder / "company.pem"))
        with running() as proxy:
            yield proxy


@pytest.fixture
def behind(proxy, authority):
    certificate = Certificate(str(authority.issue(HOSTS)), HOSTS)
    return lambda serve, origin="https://localhost": Api(
        proxy, serve, origin, certificate=certificate
    )


@pytest.fixture
def trusting(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(authority.file)
    COMPANY.configure_trust(context)
    return context


def shake(api, context, host="localhost", **options):
    return api.enter_context(context.wrap_socket(api.connect(), server_hostname=host, **options))


def is_ended(connection):
    return (("organizationName", "Stagestorm"),) in connection.getpeercert()["issuer"]


def call(connection, body=b""):
    head = b"POST / HTTP/1.1\r\nhost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    connection.sendall(head + body)
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def problems(api):
    api.lift(api.inject("http_status", status=500, path="/never"))
    return [problem for problem in api.proxies.problems if problem.dependency == api.name]


def test_calls_over_tls_are_carried_whole_faulted_and_recorded(behind, trusting):
    seen, large = [], bytes(range(256)) * 8192
    with behind(secure(answering(reply(large), seen))) as api:
        client = shake(api, trusting)
        assert call(client, large) == (200, large)
        api.inject("http_status", status=429)
        assert call(client)[0] == 429
        assert [(headers.items()[0], body) for _, headers, body in seen] == [
            (("host", "localhost"), large)
        ]
        assert [row.status for row in api.rows(2)] == [200, 429]


def test_a_reply_that_ends_by_closing_ends_its_tls_properly(behind, trusting):
    def serve(connection):
        connection.recv(1024)
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nall of it")

    with behind(secure(serve)) as api:
        client = shake(api, trusting, suppress_ragged_eofs=False)
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert read_to_the_end(client).endswith(b"all of it")


def test_a_greeting_may_arrive_in_pieces(behind, trusting):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = trusting.wrap_bio(incoming, outgoing, server_hostname="localhost")
    with suppress(ssl.SSLWantReadError):
        tls.do_handshake()
    with behind(secure()) as api:
        client = api.connect()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for size in (1, 3, 100, -1):
            client.sendall(outgoing.read(size))
            time.sleep(0.01)
        while not tls.version():
            incoming.write(client.recv(65536))
            with suppress(ssl.SSLWantReadError):
                tls.do_handshake()
        assert is_ended(tls)


@pytest.mark.parametrize(
    ("offered", "spoken", "agreed", "ended"),
    [
        ([], ["h2", "http/1.1"], None, True),
        (["h2", "http/1.1"], ["h2", "http/1.1"], "http/1.1", True),
        (["h2", "http/1.1"], [], "http/1.1", True),
        (["h2", "http/1.1"], ["h2"], "h2", False),
        (["h2"], ["h2", "http/1.1"], "h2", False),
        (["h2"], ["http/1.1"], None, False),
    ],
)
def test_http_1_is_chosen_where_both_ends_speak_it(
    behind, trusting, offered, spoken, agreed, ended
):
    trusting.set_alpn_protocols(offered)
    with behind(secure(echo, protocols=spoken)) as api:
        client = shake(api, trusting)
        assert (client.selected_alpn_protocol(), is_ended(client)) == (agreed, ended)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_server_that_asks_for_the_clients_certificate_gets_it(behind, trusting, version):
    COMPANY.issue_cert("me").configure_cert(trusting)
    with behind(secure(mutual=True, newest=version)) as api:
        assert json.loads(call(shake(api, trusting))[1])["client"]
        assert problems(api) == []
        assert api.name not in api.proxies.counted


def test_tls_to_the_proxys_own_address_is_passed_on(behind, trusting):
    with behind(secure()) as api:
        assert not is_ended(shake(api, trusting, "127.0.0.1"))


def test_an_untrusted_upstream_is_never_vouched_for_and_is_named_if_the_proxy_must_trust_it(
    behind, trusting
):
    with behind(secure(certificate=trustme.CA().issue_cert("localhost"))) as api:
        with pytest.raises(ssl.SSLCertVerificationError):
            shake(api, trusting)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        assert call(shake(api, trusting))[0] == 200
        assert problems(api) == []
        with pytest.raises(ConnectionError):
            call(api.connect())
        assert [type(problem) for problem in problems(api)] == [CertificateUntrusted]


def rejection(api):
    for _ in range(500):
        if found := problems(api):
            return found
        time.sleep(0.01)
    return None


def test_a_client_with_a_store_of_its_own_is_the_harnesss_trouble(behind):
    COMPANY.configure_trust(own_store := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    with behind(secure()) as api:
        with pytest.raises(ssl.SSLCertVerificationError):
            shake(api, own_store)
        assert rejection(api) == [CertificateRejected(api.name, "TLSV1_ALERT_UNKNOWN_CA")]


def test_so_is_one_that_hangs_up_on_the_certificate_unless_calls_are_made(behind, trusting):
    with behind(secure()) as api:
        for _ in range(3):
            shake(api, trusting).close()
        assert rejection(api) == [CertificateRejected(api.name)]
        call(shake(api, trusting))
        assert problems(api) == []


@pytest.fixture
def company(monkeypatch):
    with company_proxy() as company:
        for name in ("https_proxy", "http_proxy"):
            monkeypatch.setenv(name, company.url)
        monkeypatch.setenv("no_proxy", "other.test")
        yield company


def test_an_https_upstream_is_reached_through_the_companys_proxy(behind, trusting, company):
    with behind(secure(answering(reply())), "https://api.corp.test") as api:
        assert call(shake(api, trusting, "api.corp.test")) == (200, JSON)
        assert set(company.asked) == {f"CONNECT api.corp.test:{api.server_port}"}


def test_plain_http_is_sent_to_it_as_whole_urls(behind, company):
    with behind(None, "http://api.corp.test") as api:
        assert api.call("/a?b").body == JSON
        assert company.asked == [f"GET http://api.corp.test:{api.server_port}/a?b"]
        assert api.seen[0][1]["Host"] == f"api.corp.test:{api.server_port}"


def test_its_refusal_is_named(behind, company):
    with behind(secure(), "https://banned.corp.test") as api:
        with pytest.raises(ConnectionError):
            api.call()
        error = f"the proxy in HTTPS_PROXY ({company.address}) refused the connection (status 403)"
        assert problems(api) == [UpstreamProxyFailed(api.name, error)]
