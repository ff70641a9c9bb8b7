"""Fetching the server that Toxiproxy's makers released for this machine."""

import hashlib
import os
import platform
import re
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

from stagestorm.errors import SetupError

_MIRROR_SETTING = "STAGESTORM_TOXIPROXY_RELEASES"
_RELEASES = "https://github.com/Shopify/toxiproxy/releases/download"
_SYSTEMS = {"Linux": "linux", "Darwin": "darwin"}
_MACHINES = {"x86_64": "amd64", "aarch64": "arm64", "arm64": "arm64"}
_MAX_SILENCE_S = 30.0


def fetch_release(version: str) -> bytes:
    """The server's binary, checked against the release's `checksums.txt`."""
    name = _asset_name()
    release = f"{_releases()}/v{version}"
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
