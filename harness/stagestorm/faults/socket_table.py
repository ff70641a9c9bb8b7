"""The connections to a loopback port, from the machine's table. Toxiproxy does not list them.

psutil would search every process for each socket's owner, and on macOS needs root to do so.
"""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

_LINUX_TABLE = Path("/proc/net/tcp")
_LINUX_ROW = re.compile(r": 0100007F:(\w{4}) 0100007F:(\w{4}) (\w\w) ")
_NETSTAT_ROW = re.compile(r" 127\.0\.0\.1\.(\d+) +127\.0\.0\.1\.(\d+) +(\w+)")
_OPEN = {"01", "08", "ESTABLISHED", "CLOSE_WAIT"}
_NETSTAT_TIMEOUT_S = 2.0


def clients_of(port: int) -> dict[int, bool]:
    """For each client's port, whether the server still holds that connection.

    One that was closed stays listed for a while, unless it was reset. With no table, none is.
    """
    clients: dict[int, bool] = {}
    for local, remote, state in _rows():
        if local == port:
            clients[remote] = state in _OPEN
        elif remote == port:
            clients.setdefault(local, False)
    return clients


def _rows() -> list[tuple[int, int, str]]:
    with suppress(OSError):
        return _parsed(_LINUX_ROW, _LINUX_TABLE.read_text(), base=16)
    with suppress(OSError, subprocess.TimeoutExpired):
        netstat = subprocess.run(
            ["netstat", "-an", "-p", "tcp"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_NETSTAT_TIMEOUT_S,
        )
        return _parsed(_NETSTAT_ROW, netstat.stdout, base=10)
    return []


def _parsed(row: re.Pattern[str], table: str, base: int) -> list[tuple[int, int, str]]:
    return [
        (int(local, base), int(remote, base), state) for local, remote, state in row.findall(table)
    ]
