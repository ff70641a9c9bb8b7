"""Finding, building and downloading the server, with a fake Go and a local mirror."""

import asyncio
import functools
import hashlib
import http.server
import os
import platform
import sys
import threading

import psutil
import pytest

from stagestorm.errors import SetupError
from stagestorm.faults.tcp import install
from stagestorm.faults.tcp.install import (
    VERSION,
    download_toxiproxy,
    find_toxiproxy,
    obtain_toxiproxy,
    toxiproxy_version,
)
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import Supervisor

SERVER = f"#!/bin/sh\necho toxiproxy-server version {VERSION}\n"
ASSET = "toxiproxy-server-linux-arm64"


def program(path, text=SERVER):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def supervisor():
    with Supervisor() as supervisor:
        yield supervisor


@pytest.fixture(autouse=True)
def cached(tmp_path, monkeypatch, supervisor):
    """A machine with no Toxiproxy, no Go and no mirror that answers. Gives the cache's file."""
    monkeypatch.delenv("STAGESTORM_TOXIPROXY", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    nowhere = f"http://{LOOPBACK}:{supervisor.reserve_port()}"
    monkeypatch.setenv("STAGESTORM_TOXIPROXY_RELEASES", nowhere)
    return tmp_path / "cache" / "stagestorm" / f"toxiproxy-server-{VERSION}"


@pytest.fixture
def fake_go(tmp_path):
    def install(script):
        program(tmp_path / "bin" / "go", f"#!/bin/sh\nPATH={os.defpath}\ncd {tmp_path}\n{script}\n")

    program(tmp_path / "server")
    return install


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The folder of a release on a local mirror."""
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    folder = tmp_path / "mirror" / f"v{VERSION}"
    publish(folder, SERVER)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.HTTPServer((LOOPBACK, 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, args=[0.01]).start()
        url = f"http://{LOOPBACK}:{mirror.server_port}/"
        monkeypatch.setenv("STAGESTORM_TOXIPROXY_RELEASES", url)
        yield folder
        mirror.shutdown()


def publish(folder, text):
    program(folder / ASSET, text)
    digest = hashlib.sha256(text.encode()).hexdigest()
    (folder / "checksums.txt").write_text(f"{'0' * 64}  {ASSET}.sbom\n{digest}  {ASSET}\n")


def obtain(supervisor):
    said = []
    return asyncio.run(obtain_toxiproxy(supervisor, said.append)), said


def test_the_setting_comes_before_path_and_path_before_the_cache(tmp_path, cached, monkeypatch):
    assert find_toxiproxy() is None
    assert program(cached) == find_toxiproxy()
    assert program(tmp_path / "bin" / "toxiproxy-server") == find_toxiproxy()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAGESTORM_TOXIPROXY", "mine")
    assert program(tmp_path / "mine") == find_toxiproxy()


@pytest.mark.parametrize(("system", "folder"), [("linux", ".cache"), ("darwin", "Library/Caches")])
def test_the_default_cache(tmp_path, cached, monkeypatch, system, folder):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "platform", system)
    assert program(tmp_path / folder / "stagestorm" / cached.name) == find_toxiproxy()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("absent", "does not exist"), ("text", "not an executable"), (".", "not an executable")],
)
def test_a_bad_setting_is_not_passed_over(tmp_path, cached, monkeypatch, name, cause):
    program(cached)
    (tmp_path / "text").touch()
    monkeypatch.setenv("STAGESTORM_TOXIPROXY", str(tmp_path / name))
    with pytest.raises(SetupError, match=f"STAGESTORM_TOXIPROXY names .*{cause}"):
        find_toxiproxy()


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("http://127.0.0.1:8474", LOOPBACK),
        ("HTTP://localhost:8474/", LOOPBACK),
        ("http://[::1]:8474", "::1"),
    ],
)
def test_a_url_names_a_running_server(supervisor, monkeypatch, url, host):
    monkeypatch.setenv("STAGESTORM_TOXIPROXY", url)
    assert obtain(supervisor) == (Address(host, 8474, "http://"), [])


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://toxiproxy.invalid:8474", "not this machine"),
        ("http://192.0.2.1:8474", "not this machine"),
        ("http://me:secret@127.0.0.1:8474", "is not the URL"),
        ("https://127.0.0.1:8474", "is not the URL"),
        ("http://127.0.0.1:8474/proxies", "is not the URL"),
        ("localhost:8474", "is not the URL"),
        ("http://", "is not the URL"),
    ],
)
def test_any_other_url_is_refused_on_its_spelling(monkeypatch, url, cause):
    monkeypatch.setenv("STAGESTORM_TOXIPROXY", url)
    with pytest.raises(SetupError, match=cause) as raised:
        find_toxiproxy()
    assert "secret" not in str(raised.value)


def test_embedded_neither_finds_nor_builds(supervisor, cached, fake_go, monkeypatch):
    program(cached)
    fake_go("exit 1")
    monkeypatch.setenv("STAGESTORM_TOXIPROXY", "embedded")
    assert obtain(supervisor) == (None, [])


def test_without_go_nothing_is_built(supervisor):
    assert obtain(supervisor) == (None, [])


def test_go_builds_the_pinned_version_once(supervisor, tmp_path, cached, fake_go, monkeypatch):
    monkeypatch.setenv("GOOS", "windows")
    fake_go('echo "$GOOS$*" > arguments; cp server "$GOBIN"')
    binary, said = obtain(supervisor)
    assert binary == cached
    assert len(said) == 1
    arguments = (tmp_path / "arguments").read_text()
    assert arguments.startswith("install ")
    assert arguments.endswith(f"/cmd/server@v{VERSION}\n")
    assert f".Version={VERSION}" in arguments
    assert obtain(supervisor) == (cached, [])


def test_two_builds_at_once_leave_one_server(supervisor, cached, fake_go):
    fake_go('cp server "$GOBIN"')

    async def both():
        return await asyncio.gather(*(obtain_toxiproxy(supervisor, print) for _ in range(2)))

    assert asyncio.run(both()) == [cached, cached]
    assert list(cached.parent.iterdir()) == [cached]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo needs go 1.22; exit 1", "needs go 1.22"),
        ('echo half > "$GOBIN/server"', "could not be run"),
        ("mkdir cache; touch cache/stagestorm; cp server $GOBIN", "could not be written"),
    ],
)
def test_a_failed_build_says_why(supervisor, fake_go, script, cause):
    fake_go(script)
    binary, said = obtain(supervisor)
    assert binary is None
    assert cause in said[-1]
    assert find_toxiproxy() is None


def test_a_build_is_bounded_in_time(supervisor, fake_go, monkeypatch):
    monkeypatch.setattr(install, "_BUILD_TIMEOUT_S", 0.05)
    fake_go("exec sleep 60")
    binary, said = obtain(supervisor)
    assert binary is None
    assert "took more than 0.05s" in said[-1]


def test_a_cancelled_build_leaves_no_process(supervisor, tmp_path, cached, fake_go):
    os.mkfifo(tmp_path / "pid")
    fake_go("echo $$ > pid; exec sleep 60")

    async def cancel():
        building = asyncio.create_task(obtain_toxiproxy(supervisor, print))
        pid = await asyncio.to_thread((tmp_path / "pid").read_text)
        building.cancel()
        await asyncio.wait([building])
        return int(pid)

    assert not psutil.pid_exists(asyncio.run(cancel()))
    assert not cached.parent.exists()


def test_a_download_is_installed_and_then_found(release, cached):
    assert download_toxiproxy() == cached == find_toxiproxy()
    assert toxiproxy_version(cached) == VERSION
    assert list(cached.parent.iterdir()) == [cached]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda release: (release / ASSET).write_text("other"), "does not match its checksum"),
        (lambda release: (release / ASSET).unlink(), f"{ASSET} could not .* 404"),
        (lambda release: (release / "checksums.txt").unlink(), "checksums.txt could not .* 404"),
        (lambda release: (release / "checksums.txt").write_text("<html>"), "has no checksum"),
        (lambda release: publish(release, "not a program"), "could not be run"),
    ],
)
def test_a_bad_release_leaves_nothing(release, cached, damage, cause):
    damage(release)
    with pytest.raises(SetupError, match=cause):
        download_toxiproxy()
    assert not list(cached.parent.glob("*"))


def test_a_download_with_no_network():
    with pytest.raises(SetupError, match=r"the connection failed .*refused"):
        download_toxiproxy()


def test_a_download_for_an_unsupported_platform(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(SetupError, match=r"no Toxiproxy download .* riscv64"):
        download_toxiproxy()


@pytest.mark.parametrize("url", ["releases", f"http://me:secret@{LOOPBACK}/"])
def test_a_bad_mirror_is_refused_and_not_shown(monkeypatch, url):
    monkeypatch.setenv("STAGESTORM_TOXIPROXY_RELEASES", url)
    with pytest.raises(SetupError, match="must be an http or https URL") as raised:
        download_toxiproxy()
    assert "secret" not in str(raised.value)


def test_the_version_of_an_unstamped_build_and_of_another_program(tmp_path):
    assert toxiproxy_version(program(tmp_path / "a", SERVER.replace(VERSION, "git"))) == "unknown"
    with pytest.raises(SetupError, match="is not Toxiproxy's server"):
        toxiproxy_version(program(tmp_path / "b", "#!/bin/sh\necho hello\n"))
