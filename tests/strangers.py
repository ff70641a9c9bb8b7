"""Another user of this machine, who tries a test's own files and ports. It needs root."""

import os
import shutil
import subprocess
import sys

import pytest

_NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}

needs_a_stranger = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("curl"),
    reason="Acting as another user needs Linux, root and curl.",
)


def as_stranger(*command, stdin=b""):
    """The system's own programs only: this Python may be in a folder that is closed to others."""
    return subprocess.run(
        [*map(str, command)],
        input=stdin,
        capture_output=True,
        cwd="/",
        env={"PATH": "/usr/bin:/bin"},
        timeout=60,
        **_NOBODY,
    )


def fetch(url, *options, stdin=b"", patience_s=30):
    """The headers and body that the stranger gets, which are empty if there is no answer."""
    patience = "--connect-timeout", 0.5, "--max-time", patience_s
    done = as_stranger("curl", "-si", *patience, *options, url, stdin=stdin)
    return done.stdout.decode(errors="replace")
