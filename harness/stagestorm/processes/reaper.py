"""Cleans up after a coordinator that was killed before it could do so itself.

It reads one line for each child that starts (`+ PID BORN_AT MARK`) or has been stopped
(`- PID`), and one for the secrets that logs may hold (`* JSON`). Its input closes however the
coordinator ends. What is still listed then is killed, and the logs are masked.
"""

import json
import shutil
import signal
import sys
from pathlib import Path

from stagestorm.masking import Secrets, mask_logs
from stagestorm.masking.learned import FILE, Learned
from stagestorm.processes.tree import ProcessTree


def main(scratch: str, logs: str) -> None:
    # A service manager that stops a job signals all of its processes, and this one must end last.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    trees: dict[str, ProcessTree] = {}
    secrets = None
    for line in sys.stdin:
        sign, pid, *rest = line.split()
        if sign == "*":
            secrets = Secrets(json.loads(line[2:]))
        elif sign == "+":
            trees[pid] = ProcessTree(int(pid), float(rest[0]), rest[1])
        else:
            trees.pop(pid, None)
    for tree in reversed(trees.values()):
        tree.end(grace_s=0)
    if secrets:
        Learned(Path(scratch, FILE)).read(secrets.add)
    shutil.rmtree(scratch, ignore_errors=True)
    if secrets:
        mask_logs(Path(logs), secrets)


if __name__ == "__main__":
    main(*sys.argv[1:])
