"""HTTP faults in whole runs."""

import ssl
import time

import pytest
import trustme

from command import run, start, steady
from faults.http.proxy import answering, reply
from faults.sockets import upstream

pytestmark = pytest.mark.long

RETRYING = """
import os, ssl, urllib.error, urllib.request

TLS = ssl.create_default_context()

def ask(question):
    for _ in range(3):
        try:
            with urllib.request.urlopen(os.environ["API"], question.encode(), context=TLS) as reply:
                return reply.read().decode()
        except urllib.error.HTTPError as error:
            error.close()
    raise RuntimeError("gave up")
"""


@pytest.fixture
def https(tmp_path, monkeypatch):
    """The URL of a server whose certificate names only `localhost`."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)

    def serve(connection):
        with context.wrap_socket(connection, server_side=True) as secure:
            answering(reply())(secure)

    with upstream(serve) as port:
        yield f"https://localhost:{port}/v1"


def test_failing_two_attempts_triples_the_calls_to_an_https_dependency(tmp_path, https):
    (tmp_path / "retrying.py").write_text(RETRYING)
    plan = f"""
        target: {{function: "retrying:ask"}}
        dependencies: {{api: {{upstream: "{https}", env: API}}}}
        cases: [{{input: "question {{request_id}}", expect: {{$: {{contains: hello}}}}}}]
        load: {steady("20/s", "4s")}
        faults:
          - {{type: fail_first, dependency: api, attempts: 2, start: 1s, duration: 2s}}
          - {{type: http_empty, dependency: api, path: /other, start: 1s, duration: 2s}}
    """
    done = run(tmp_path, plan)
    assert done.outcomes == {"ok": 80}
    calls = done.table("calls")
    assert (calls[calls.at_s >= 0].status == 200).sum() == 80
    assert calls[calls.at_s.between(1, 3)].groupby("fingerprint").size().median() == 3
    assert done.code == 3
    assert "http_empty met no request" in " ".join(done.stdout.split())


def test_an_https_target_takes_http_faults_and_a_dead_proxy_is_no_pass(tmp_path, https):
    plan = f"""
        target: {{http: "{https}"}}
        load: {steady("20/s", "8s")}
        faults: [{{type: http_status, status: 429, dependency: target, start: 1s, duration: 1s}}]
        expect: [error_rate <= 100%]
    """
    running = start(tmp_path, plan)
    running.until(lambda: "Running" in running.stdout + running.stderr)
    after_the_fault = time.monotonic() + 4
    running.until(lambda: time.monotonic() > after_the_fault)
    running.member("stagestorm.faults.http.server").kill()
    done = running.finish()
    assert set(done.table("calls").status) == {200, 429}
    assert done.code == 3
    assert "http-proxy was killed" in " ".join(done.stdout.split())
