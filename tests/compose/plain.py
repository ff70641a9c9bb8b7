"""Runs a Compose service as a plain process, with the command and settings that Compose gives it.

Like a container, it has its own process ids, host name, temporary folder and mounts, and as it
leads a session, its own share of a busy CPU. Unlike one, it runs this machine's programs as root,
and its paths are under `top`, not under /.
"""

import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from compose.stack import ROOT, copied, image_env, instructions
from processes import wait_until
from stagestorm.processes.supervisor import search_path

_PATHS = ("/home/stagestorm", "/plans", "/etc/stagestorm", "/prometheus", "/data")


class Plain:
    def __init__(self, name, service, top, folder, program):
        self._name, self._service, self._top, self._folder = name, service, top, folder
        self._ours = "build" in service
        self._command = [*([program] if program else []), *service["command"]]
        self._init = None
        settings = {**(image_env() if self._ours else {}), **service.get("environment", {})}
        self.env = {
            **{key: os.environ[key] for key in ("PYTHONPATH", "LANG") if key in os.environ},
            "PATH": f"{top}/usr/local/bin:{folder}/bin:{search_path()}",
            "HOME": str(top),
            "TMPDIR": str(top),
            **{key: self._moved(value) for key, value in settings.items()},
        }

    @contextmanager
    def running(self, enter_network):
        """Yields once its own health check passes."""
        apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"]
        log = self._folder / f"{self._name}.log"
        with log.open("w") as file:
            process = psutil.Popen(
                [*enter_network, *apart, "setsid", "bash", "-ec", self._script()],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

        def healthy():
            assert process.poll() is None, log.read_text()
            if "started" not in log.read_text():
                return False
            self._init = process.children()[0]
            return self.check_health()

        try:
            wait_until(healthy, 90)
            yield self
        finally:
            # All in a namespace of process ids end with its first.
            for member in process.children() if process.poll() is None else ():
                member.kill()
            process.wait()

    @property
    def exec(self):
        """The prefix that does what `docker compose exec` does."""
        settings = [f"{key}={value}" for key, value in self.env.items()]
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount", "--uts"]
        return [*enter, "--wd", "setsid", "--wait", "env", "-i", *settings]

    @property
    def processes(self):
        return self._init.children(recursive=True)

    def check_health(self):
        _, *check = self._service["healthcheck"]["test"]
        if check[0] == "/toxiproxy-cli":  # Only the server is at hand. This is the call it makes.
            check = ["wget", "-q", "-O", "/dev/null", f"{check[check.index('--host') + 1]}/proxies"]
        return subprocess.run([*self.exec, *check], capture_output=True).returncode == 0

    def _script(self):
        steps = [
            ["mount", "-t", "tmpfs", "tmpfs", self._top],
            ["mount", "--bind", self._folder / "hosts", "/etc/hosts"],
            ["hostname", self._name],
            ["cd", self._top],
        ]
        if self._ours:
            workdir = f"{self._top}{instructions('WORKDIR')[-1][0]}"
            steps += [
                ["install", "-D", ROOT / source, f"{self._top}{to}"]
                for source, to in copied().items()
                if to.startswith("/")
            ]
            steps.append(["mkdir", workdir])
        for volume in self._service.get("volumes", []):
            source, target = self._folder / volume["source"], f"{self._top}{volume['target']}"
            mode = "ro" if volume.get("read_only") else "rw"
            steps += [
                ["mkdir", "-p", source, target],
                ["mount", "-o", f"bind,{mode}", source, target],
            ]
        steps += [["cd", workdir]] if self._ours else []
        steps += [["echo", "started"], [*map(self._moved, self._command)]]
        # The shell stays, to reap orphans as Compose's `init` does.
        return "\n".join(shlex.join(map(str, step)) for step in steps) + " &\nwait $!"

    def _moved(self, word):
        flag, equals, path = word.rpartition("=")
        is_path = any(Path(path).is_relative_to(known) for known in _PATHS)
        return f"{flag}{equals}{self._top}{path}" if is_path else word
