"""The Compose file as Compose reads it, and the Dockerfile's settings."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def services(profile=None, **variables):
    """Those that `up` would start."""
    program = shutil.which("docker-compose") or pytest.skip("docker-compose is not installed")
    env = {k: v for k, v in os.environ.items() if not k.startswith(("STAGESTORM_", "COMPOSE_"))}
    chosen = ["--profile", profile] if profile else []
    done = subprocess.run(
        [program, "--env-file", os.devnull, *chosen, "config", "--format", "json"],
        cwd=ROOT,
        env=env | variables,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def instructions(name):
    """The words of each such instruction in the Dockerfile."""
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{name} ")]


def image_env():
    return dict(word.split("=", 1) for words in instructions("ENV") for word in words)


def copied():
    """Each path that the image takes from the checkout, and where it goes."""
    return {
        source: words[-1]
        for words in instructions("COPY")
        if not words[0].startswith("--from")
        for source in words[:-1]
    }


def on_the_host(service, path):
    """The file that a path in a container is mounted from, if any."""
    for volume in service.get("volumes", []):
        if volume["type"] == "bind" and Path(path).is_relative_to(volume["target"]):
            return Path(volume["source"], Path(path).relative_to(volume["target"]))
    return None
