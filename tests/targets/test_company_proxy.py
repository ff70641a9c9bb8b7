"""A target on another machine, for a user who has a proxy. Its name leads to loopback."""

import os
import ssl
import urllib.request
from contextlib import ExitStack

import pytest
import trustme
from aiohttp import web

from company import company_proxy
from forwarding import forwarding
from mirror import mirror
from namespace import two_machines
from stagestorm.outbound.inprocess.environment import hide_proxy_variables
from stagestorm.targets.base import Answer


async def _hello(request):
    return web.Response(text="hello")


@pytest.fixture
def actor(monkeypatch):
    """Gives this process an actor's variables. `own` gets the company's proxy."""
    with two_machines() as (here, _), here.entered(), ExitStack() as stack:
        company = stack.enter_context(company_proxy())

        def actor(own):
            proxy = stack.enter_context(forwarding(["*.vendor.test"], **own(company)))
            for name in {name for name in (*os.environ, *proxy.env) if "proxy" in name.lower()}:
                monkeypatch.setenv(name, proxy.env.get(name, ""))
            monkeypatch.setattr(urllib.request, "os", os)
            hide_proxy_variables()
            return company

        yield actor


@pytest.fixture
def tls(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("api.vendor.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


def test_the_load_goes_through_it_and_the_server_sees_no_trace_of_that(actor, call, tls):
    company = actor(lambda company: {"ALL_PROXY": company.url})
    for scheme, context, methods in [("https", tls, ["CONNECT"]), ("http", None, ["GET"] * 2)]:
        company.asked.clear()
        with mirror(context) as server:
            host = f"api.vendor.test:{server.server_port}"
            called = call("http", {"url": f"{scheme}://{host}/ask?q=1"}, _hello, times=2)
        assert [asked.split()[0] for asked in company.asked] == methods
        for seen in (result.output for result in called.results):
            assert (seen["path"], seen["headers"]["Host"]) == ("/ask?q=1", host)
            assert "Proxy-Authorization" not in seen["headers"]

    company.asked.clear()
    assert call("http", {}, _hello).result == Answer("hello")
    assert company.asked == []


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("http://{}", "wants a login (status 407)"),
        ("http://ann:secret@127.0.0.1:1", "(127.0.0.1:1) cannot be reached"),
        ("socks5://{}", "is a socks5:// proxy"),
    ],
)
def test_its_failure_is_not_the_targets(actor, call, url, why):
    actor(lambda company: {"ALL_PROXY": url.format(company.address)})
    for scheme in ("http", "https"):
        failure = call("http", {"url": f"{scheme}://api.vendor.test:PORT/"}, _hello).result
        assert (failure.kind, failure.unsent) == ("proxy", True)
        assert failure.message.startswith("the proxy in ALL_PROXY (127.0.0.1:")
        assert why in failure.message
        assert "secret" not in failure.message
