import socket

import pytest


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    for name in ("socket", "getaddrinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it used the network"))


def upstream(address):
    return f"dependencies: {{db: {{upstream: '{address}', env: DB}}}}"


@pytest.mark.parametrize(
    "address", ["LOCALHOST:80", "127.9.9.9:80", "http://[::1]/a", "redis://:p@ss@localhost/0"]
)
def test_loopback_is_allowed(load, address):
    load(upstream(address))


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("https://DB.invalid/v1", "db.invalid"),
        ("192.0.2.1:80", "192.0.2.1"),
        ("[2001:db8::1]:80", "2001:db8::1"),
        ("http://localhost@db.invalid", "db.invalid"),
        ("http://db.invalid#@localhost", "db.invalid"),
        ("http://127.0.0.1.db.invalid", "127.0.0.1.db.invalid"),
        ("0177.0.0.1:80", "0177.0.0.1"),
        ("0.0.0.0:80", "0.0.0.0"),
    ],
)
def test_any_other_host_must_be_named(load, problems, address, host):
    [problem] = problems(upstream(address), allow=["other.invalid"])
    assert f"--allow-host {host}." in problem
    load(upstream(address), allow=[host.upper()])


@pytest.mark.parametrize(
    "address",
    [
        "http://db.invalid\\@localhost",
        "mongodb://localhost:1,db.invalid:2/a",
        "mongodb+srv://localhost/a",
        "postgres://localhost/a?host=db.invalid",
        "postgres://localhost/a?ssl=1&%68ostaddr=192.0.2.1",
    ],
)
def test_an_address_that_a_client_might_read_otherwise_is_refused(problems, address):
    [problem] = problems(upstream(address))
    assert "dependencies.db.upstream" in problem


def test_messages_hide_secrets(problems, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", 'hunter"22')
    found = problems("seed: ${MY_TOKEN}\n" + upstream("postgres://me:hunter33@db.invalid/a"))
    assert len(found) == 2
    assert "hunter" not in str(found)


def test_the_saved_plan_hides_secrets_and_nothing_else(load, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_TOKEN", "123456789012")
    loaded = load(
        "target: {function: 'a:b', args: {password: abc, max_tokens: 4096}}\n"
        "cases:\n- ${MY_TOKEN}\n- {input: a, expect: {token: visible}}\n"
        + upstream("postgres://me:hunter22@localhost/a")
    )
    loaded.draft.save(tmp_path / "saved.yaml")
    saved = (tmp_path / "saved.yaml").read_text()
    words = ["123456789012", "abc", "hunter22", "4096", "visible"]
    assert [word for word in words if word in saved] == ["4096", "visible"]
    assert loaded.plan.target.args["password"] == "abc"
