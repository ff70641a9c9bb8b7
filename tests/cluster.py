"""A real Ray cluster, each node in network, mount and time namespaces of its own. It needs root.

The namespaces are joined to each other and to nothing else, so no packet can leave. A worker node
cannot see `folder`, and its monotonic clock is far from the head's.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from processes import wait_until

RAY = str(Path(sysconfig.get_path("scripts"), "ray"))
HEAD = "10.213.0.1:6379"


def _run(*command, env=None):
    # In a session of its own, each node's Ray gets its own share of a busy CPU.
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=180, start_new_session=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Machine:
    def __init__(self, number, folder):
        self.host = f"10.213.0.{number + 1}"
        self.clock_offset_s = 1000 * number
        self._folder = folder
        namespaces = ["--net", "--mount", "--time", f"--monotonic={self.clock_offset_s}", "--fork"]
        self._unshare = psutil.Popen(["unshare", *namespaces, "sleep", "3600"])
        (holder,) = wait_until(self._unshare.children)
        self.pid = holder.pid
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        assert self._network != Path("/proc/self/ns/net").readlink()
        self.prefix = ["nsenter", "--target", str(self.pid), "--net"]
        """Put before a command, it runs that on this machine."""
        self.run("ip", "link", "set", "lo", "up")
        if number:
            self.prefix += ["--mount", "--time"]
            self.run("mount", "-t", "tmpfs", "tmpfs", str(folder))
        # The safe start: without this file in HOME, Ray looks for cloud metadata addresses.
        self.run("sh", "-c", 'mkdir "$0" && echo {} > "$0"/ray_bootstrap_config.yaml', self.home)

    @property
    def home(self):
        return str(self._folder / "home")

    @property
    def env(self):
        """What a process on this machine should add to its environment."""
        return {
            "HOME": self.home,
            "TMPDIR": str(self._folder),
            "RAY_TMPDIR": str(self._folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self._folder.name.encode().hex(),
        }

    def run(self, *command, env=None):
        return _run(*self.prefix, *command, env={**os.environ, **self.env, **(env or {})})

    def processes(self):
        """All that runs in its network namespace, and so was started by the test."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._network:
                    found.append(process)
        return found

    def unplug(self):
        self.run("ip", "link", "set", "wire", "down")

    def power_off(self):
        def all_gone():
            for process in (found := self.processes()):
                with suppress(psutil.Error):
                    process.kill()
            return not found

        wait_until(all_gone)
        self._unshare.wait()


class Network:
    def __init__(self, folder):
        self.folder = folder
        self.machines = []

    def add(self):
        number = len(self.machines)
        self.machines.append(machine := Machine(number, self.folder))
        head, port = self.machines[0], f"port{number}"
        if number:
            peer = ["peer", "name", "wire", "netns", str(machine.pid)]
            head.run("ip", "link", "add", port, "type", "veth", *peer)
            head.run("ip", "link", "set", port, "master", "wire", "up")
        else:
            head.run("ip", "link", "add", "wire", "type", "bridge")
        machine.run("ip", "address", "add", f"{machine.host}/24", "dev", "wire")
        machine.run("ip", "link", "set", "wire", "up")
        return machine

    def start_ray(self, machine, cpus, env=None):
        role = (
            ["--head", "--port=6379", "--include-dashboard=false"]
            if machine is self.machines[0]
            else [f"--address={HEAD}"]
        )
        sizes = [f"--num-cpus={cpus}", f"--object-store-memory={80 * 2**20}"]
        own = [f"--node-ip-address={machine.host}", "--disable-usage-stats"]
        machine.run(RAY, "start", *role, *sizes, *own, env=env)

    def until_clean(self):
        with suppress(AssertionError):
            wait_until(lambda: not self.leftovers(), 60)
        assert self.leftovers() == []

    def leftovers(self):
        """The command lines of what runs of Stagestorm's have left on any machine."""
        found = []
        for process in (p for machine in self.machines for p in machine.processes()):
            with suppress(psutil.Error):
                line = " ".join(process.cmdline())
                if any(s in line for s in ("-m stagestorm", "ray::A", "-proxy-metrics")):
                    found.append(line)
        return found


@contextmanager
def network():
    """Machines with nothing on them yet. All that they run is ended on exit."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("Making network namespaces needs Linux, root and iproute2.")
    # Short, as Ray's sockets go below it.
    made = Network(Path(tempfile.mkdtemp(prefix="c", dir="/tmp")))
    try:
        yield made
    finally:
        for machine in made.machines:
            machine.power_off()
        shutil.rmtree(made.folder)
