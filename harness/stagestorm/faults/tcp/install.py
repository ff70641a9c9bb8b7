"""Finds the real Toxiproxy server, builds it with Go, or downloads its makers' release."""

import asyncio
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

from stagestorm.errors import SetupError
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import Supervisor, log_tail

VERSION = "2.11.0"
SETTING = "STAGESTORM_TOXIPROXY"

_EMBEDDED = "embedded"
_GO_MODULE = "github.com/Shopify/toxiproxy/v2"
_BUILD_TIMEOUT_S = 300.0
_VERSION_TIMEOUT_S = 10.0
_POLL_S = 0.05
# A child that one thread starts briefly inherits another's open file, which then cannot be run.
_INSTALLING = threading.Lock()
_MIRROR_SETTING = "STAGESTORM_TOXIPROXY_RELEASES"
_RELEASES = "https://github.com/Shopify/toxiproxy/releases/download"
_SYSTEMS = {"Linux": "linux", "Darwin": "darwin"}
_MACHINES = {"x86_64": "amd64", "aarch64": "arm64", "arm64": "arm64"}
_MAX_SILENCE_S = 30.0


def find_toxiproxy() -> Path | Address | None:
    """The server that the setting names, else the one on PATH, else the one in the cache.

    An address is that of the API of a server which is running already.
    """
    setting = os.environ.get(SETTING)
    if setting == _EMBEDDED:
        return None
    if setting and re.search(r"://|^[^/]*:\d+$", setting):
        return _api_address(setting)
    if setting:
        # Path.expanduser would raise for the home of an unknown user.
        binary = Path(os.path.expanduser(setting)).absolute()  # noqa: PTH111
        if not _is_program(binary):
            what = "is not an executable file" if os.path.lexists(binary) else "does not exist"
            raise SetupError(
                f"{SETTING} names {binary}, which {what}. "
                "Set it to the path of toxiproxy-server, the URL of a running one, "
                f"or '{_EMBEDDED}', or unset it."
            )
        return binary
    if on_path := shutil.which("toxiproxy-server"):
        return Path(on_path).absolute()
    return _cached() if _is_program(_cached()) else None


def embedded_stands_in() -> bool:
    """Whether a run would have no Toxiproxy, and would not try to build one."""
    return not find_toxiproxy() and (os.environ.get(SETTING) == _EMBEDDED or not shutil.which("go"))


async def obtain_toxiproxy(
    supervisor: Supervisor, say: Callable[[str], None]
) -> Path | Address | None:
    """The server, built first if none is found and Go is here. None means the embedded proxy."""
    if (found := find_toxiproxy()) or os.environ.get(SETTING) == _EMBEDDED:
        return found
    if not (go := shutil.which("go")):
        return None
    say(f"Building Toxiproxy {VERSION} with Go. This takes about a minute, and is done once.")
    try:
        built = await _build(supervisor, go)
        return await asyncio.to_thread(lambda: _install(built.read_bytes()))
    except SetupError as error:
        say(f"Toxiproxy could not be built: {error}")
        return None


def download_toxiproxy() -> Path:
    """Put the makers' release into the cache, and return its path."""
    return _install(_fetch_release())


def toxiproxy_version(binary: Path) -> str:
    """Such as `2.11.0`, or `unknown` for an unstamped build. SetupError if it is not Toxiproxy."""
    try:
        output = subprocess.run(
            [binary, "-version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_VERSION_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"{binary.name} could not be run: {error}") from None
    if not (match := re.match(r"toxiproxy-server version (\S+)", output)):
        raise SetupError(f"{binary} is not Toxiproxy's server: `-version` gave no version.")
    return "unknown" if match[1] == "git" else match[1]


def _api_address(url: str) -> Address:
    """No message shows the URL, as it may hold a password."""
    try:
        address = Address.parse(url)
    except ValueError:
        address = None
    if not address or address.before.lower() != "http://" or address.after not in ("", "/"):
        raise SetupError(
            f"{SETTING} is not the URL of Toxiproxy's API. "
            f"Write one like http://{LOOPBACK}:8474, with no user name or path."
        )
    if not address.is_allowed(()):
        raise SetupError(
            f"{SETTING} names {address.host}, which is not this machine. "
            "Only a Toxiproxy on localhost or a loopback address can be used."
        )
    return Address(
        LOOPBACK if address.host == "localhost" else address.host, address.port, "http://"
    )


def _is_program(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()


def _cached() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not cache.is_absolute():
        cache = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return cache / "stagestorm" / f"toxiproxy-server-{VERSION}"


async def _build(supervisor: Supervisor, go: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="go-", dir=supervisor.scratch))
    stamp = f"-ldflags=-s -w -X {_GO_MODULE}.Version={VERSION}"
    command = [go, "install", stamp, f"{_GO_MODULE}/cmd/server@v{VERSION}"]
    # Build for this machine even if the user cross-compiles, and need no C compiler.
    env = {name: value for name, value in os.environ.items() if name not in ("GOOS", "GOARCH")}
    env |= {"GOBIN": str(folder), "GOTMPDIR": str(folder), "CGO_ENABLED": "0"}
    async with supervisor.start("toxiproxy-build", command, env=env, trusted=True) as build:
        deadline = asyncio.get_running_loop().time() + _BUILD_TIMEOUT_S
        while build.running:
            if asyncio.get_running_loop().time() > deadline:
                raise SetupError(f"go took more than {_BUILD_TIMEOUT_S:g}s.{log_tail(build.log)}")
            await asyncio.sleep(_POLL_S)
    if not (folder / "server").exists():
        raise SetupError(f"go {build.how_it_ended()}.{log_tail(build.log)}")
    return folder / "server"


def _install(program: bytes) -> Path:
    """Renames the file into the cache, so that a concurrent run sees a working server or none."""
    cached = _cached()
    try:
        # Whatever the umask, no other user may put a program here.
        cached.parent.mkdir(0o755, parents=True, exist_ok=True)
        with _INSTALLING, tempfile.TemporaryDirectory(prefix=".new-", dir=cached.parent) as folder:
            draft = Path(folder, cached.name)
            draft.write_bytes(program)
            draft.chmod(0o755)
            toxiproxy_version(draft)
            draft.replace(cached)
    except OSError as error:
        raise SetupError(
            f"{cached} could not be written ({error.strerror}). "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from None
    return cached


def _fetch_release() -> bytes:
    """The server's binary, checked against the release's `checksums.txt`."""
    name = _asset_name()
    release = f"{_releases()}/v{VERSION}"
    checksums = _fetch(f"{release}/checksums.txt").decode(errors="replace")
    listed = re.search(rf"^([0-9a-f]{{64}}) [ *]{re.escape(name)}\r?$", checksums, re.MULTILINE)
    if not listed:
        raise SetupError(f"{release}/checksums.txt has no checksum for {name}.")
    program = _fetch(f"{release}/{name}")
    if (found := hashlib.sha256(program).hexdigest()) != listed[1]:
        raise SetupError(
            f"{release}/{name} does not match its checksum, so it was not installed: "
            f"its SHA-256 is {found}, and checksums.txt says {listed[1]}."
        )
    return program


def _asset_name() -> str:
    system, machine = platform.system(), platform.machine()
    if system not in _SYSTEMS or machine not in _MACHINES:
        raise SetupError(
            f"There is no Toxiproxy download for {system} on {machine}. "
            "Install Go, and the next run builds it."
        )
    return f"toxiproxy-server-{_SYSTEMS[system]}-{_MACHINES[machine]}"


def _releases() -> str:
    url = os.environ.get(_MIRROR_SETTING) or _RELEASES
    # The value is not shown, as it may hold a password.
    if not re.fullmatch(r"https?://[^/@]+(/.*)?", url):
        raise SetupError(f"{_MIRROR_SETTING} must be an http or https URL with no user name in it.")
    return url.rstrip("/")


def _fetch(url: str) -> bytes:
    try:
        with urlopen(url, timeout=_MAX_SILENCE_S) as response:
            return bytes(response.read())
    except HTTPError as error:
        error.close()
        cause = f"the server answered {error.code} {error.reason}"
    except (OSError, HTTPException, ValueError) as error:
        cause = f"the connection failed ({error.reason if isinstance(error, URLError) else error})"
    raise SetupError(
        f"{url} could not be downloaded: {cause}. "
        f"Check the network, or set {_MIRROR_SETTING} to a mirror that has it."
    )
