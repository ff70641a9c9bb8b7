"""A real Ray cluster, each node in network, mount and time namespaces of its own. It needs root.

The namespaces are joined to each other and to nothing else, so no packet can leave. A worker node
cannot see `folder`, and its monotonic clock is far from the head's.
"""

import shutil
import sysconfig
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from namespace import Namespace, require_namespaces
from processes import wait_until

RAY = str(Path(sysconfig.get_path("scripts"), "ray"))
HEAD = "10.213.0.1:6379"


class Machine(Namespace):
    def __init__(self, number, folder):
        self.clock_offset_s = 1000 * number
        super().__init__(number, "--mount", "--time", f"--monotonic={self.clock_offset_s}")
        self.home = str(folder / "home")
        self.env = {
            "HOME": self.home,
            "TMPDIR": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": folder.name.encode().hex(),
        }
        if number:
            self.prefix += ["--mount", "--time"]
            self.run("mount", "-t", "tmpfs", "tmpfs", str(folder))
        # The safe start: without this file in HOME, Ray looks for cloud metadata addresses.
        self.run("sh", "-c", 'mkdir "$0" && echo {} > "$0"/ray_bootstrap_config.yaml', self.home)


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
                if any(
                    s in line
                    for s in ("-m stagestorm", "ray::Actor", "ray::NodeActor", "-proxy-metrics")
                ):
                    found.append(line)
        return found


@contextmanager
def network():
    """Machines with nothing on them yet. All that they run is ended on exit."""
    require_namespaces()
    # Short, as Ray's sockets go below it.
    made = Network(Path(tempfile.mkdtemp(prefix="c", dir="/tmp")))
    try:
        yield made
    finally:
        for machine in made.machines:
            machine.power_off()
        shutil.rmtree(made.folder)
