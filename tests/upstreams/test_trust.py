"""The run's authority is added to what each kind of client trusts, and nothing else changes."""

import os
from pathlib import Path

import certifi
import pytest
import trustme

from stagestorm.outbound.authority import Authority


@pytest.fixture
def trusted(tmp_path, monkeypatch):
    """By variable, the certificates in its file other than the run's own."""
    for name in list(os.environ):
        if any(word in name for word in ("SSL_", "CA_")):
            monkeypatch.delenv(name)

    def trusted():
        authority = Authority(tmp_path, tmp_path)
        ours, files = authority.file.read_bytes(), authority.env()
        texts = {name: Path(file).read_bytes() for name, file in files.items() if file}
        assert all(text.endswith(ours) for text in texts.values())
        return {name: text.removesuffix(ours) for name, text in texts.items()}

    return trusted


def test_a_variable_that_would_outrank_a_clients_own_choice_stays_unset(trusted):
    roots = trusted()
    assert {name for name in roots if name.endswith("_BUNDLE")} == set()
    assert roots["NODE_EXTRA_CA_CERTS"] == b""
    assert roots["SSL_CERT_FILE"].count(b"BEGIN") > 50


def test_each_variable_keeps_the_users_own_roots_and_gains_no_others(
    trusted, tmp_path, monkeypatch
):
    names = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"]
    own = {name: trustme.CA().cert_pem.bytes() for name in names}
    for name, certificate in own.items():
        (tmp_path / name).write_bytes(certificate)
        monkeypatch.setenv(name, str(tmp_path / name))
    roots = trusted()
    grpc = roots.pop("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
    assert roots == own
    assert own["SSL_CERT_FILE"] not in grpc
    assert grpc.count(b"BEGIN") >= Path(certifi.where()).read_bytes().count(b"BEGIN")


def test_a_servers_key_is_private(tmp_path):
    assert Authority(tmp_path, tmp_path).issue(["localhost"]).stat().st_mode & 0o077 == 0
