"""Hands out a run's processes, ports and scratch folder, and makes sure that none outlives it."""

import asyncio
import json
import os
import random
import shutil
import signal
import socket
import stat
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

import psutil

from stagestorm.errors import SetupError
from stagestorm.hosts import LOOPBACK
from stagestorm.masking import Secrets, learned, mask_logs
from stagestorm.masking.shapes import after_cut, mask_shapes
from stagestorm.processes.tree import MARK_VARIABLE, ProcessTree, is_alive

# Below the range that Linux and macOS give to outgoing connections. A port in that range can be
# taken by any client, even one that is retrying the port itself, while a fault has it closed.
_PORTS = range(20_000, 32_000)
# Ray puts Unix sockets some 70 characters below the scratch folder; the limit is 104 on macOS.
_MAX_TEMP_PATH = 16
_POLL_S = 0.02

ReadinessCheck = Callable[[], Awaitable[bool]]
Spawn = Callable[[str], "subprocess.Popen[bytes] | _Adopted"]


def python_module(module: str, *args: str) -> list[str]:
    """The command that runs `module`, which no file in the working folder can shadow."""
    return [sys.executable, "-P", "-m", module, *args]


def search_path() -> str:
    """PATH, after the programs installed beside Stagestorm, so its venv need not be active."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def log_tail(log: Path, lines: int = 12) -> str:
    """The end of a log, indented to follow a message; empty if nothing was logged."""
    try:
        with log.open("rb") as file:
            is_cut = file.seek(max(0, log.stat().st_size - 4096))
            end = after_cut(file.read()) if is_cut else file.read()
    except OSError:
        return ""
    # Masked before it is cut into lines, since a private key is known by its first.
    tail = mask_shapes(end.decode(errors="replace")).strip().splitlines()[-lines:]
    return "".join(f"\n    {line}" for line in tail)


class _Adopted:
    """Stands in for the Popen of another process's child, whose exit code cannot be had."""

    returncode = None

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process = psutil.Process(pid)

    def poll(self) -> int | None:
        return None if is_alive(self._process) else 0

    def wait(self, timeout: float) -> None:
        """Its parent reaps it."""


class Child:
    """A process that the supervisor started."""

    def __init__(
        self,
        name: str,
        log: Path,
        grace_s: float,
        spawn: Spawn,
        tell_reaper: Callable[[str], None],
    ) -> None:
        """`spawn` takes the mark for the process's environment. Raises SetupError."""
        self.name = name
        self.log = log
        self.ready_after_s = 0.0
        self._grace_s = grace_s
        self._spawn = spawn
        self._tell_reaper = tell_reaper
        self._readiness: tuple[ReadinessCheck, float] | None = None
        self.start()

    def start(self) -> None:
        """Also restarts it, once it has ended. Raises SetupError."""
        mark = os.urandom(16).hex()
        try:
            self._process = self._spawn(mark)
            born_at = psutil.Process(self._process.pid).create_time()
        except (OSError, psutil.Error) as error:
            raise SetupError(f"{self.name} could not be started: {error}") from None
        self.pid = self._process.pid
        self.tree = ProcessTree(self.pid, born_at, mark)
        self._tell_reaper(f"+ {self.pid} {self.tree.born_at} {mark}")
        self.ended = False

    async def end(self) -> None:
        """End it, and all that it started, now rather than when its context is left."""
        await asyncio.to_thread(self.end_within, self._grace_s)

    async def kill(self) -> None:
        """End it, and all that it started, with no warning."""
        await asyncio.to_thread(self.end_within, 0)

    def end_within(self, grace_s: float) -> None:
        if not self.ended:
            self.tree.end(grace_s)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=5)
            self.ended = True
            self._tell_reaper(f"- {self.pid}")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    async def wait(self, timeout_s: float) -> bool:
        """Whether it ended by itself in that time."""
        deadline = time.monotonic() + timeout_s
        while self.running and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        return not self.running

    def how_it_ended(self) -> str:
        code = self._process.returncode
        if code is None:
            return "ended"
        if code < 0:
            return f"was killed ({signal.strsignal(-code)})"
        return f"exited with code {code}"

    async def until_ready(self, is_ready: ReadinessCheck, timeout_s: float) -> None:
        """Polls `is_ready`. Raises SetupError, with the end of the log, if it never holds."""
        self._readiness, began_at = (is_ready, timeout_s), time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.running:
                    if await is_ready():
                        self.ready_after_s = time.monotonic() - began_at
                        return
                    await asyncio.sleep(_POLL_S)
        what = f"was not ready after {timeout_s:g}s" if self.running else self.how_it_ended()
        raise SetupError(f"{self.name} {what}.{log_tail(self.log)}")

    async def stays_ready(self, for_s: float) -> bool:
        """Whether it has a readiness check, and keeps passing it for that long."""
        until_at = time.monotonic() + for_s
        while self._readiness and await self._readiness[0]():
            if time.monotonic() >= until_at:
                return True
            await asyncio.sleep(_POLL_S)
        return False

    async def until_ready_again(self) -> None:
        """Waits for its readiness check, if it has one, after a restart. Raises SetupError."""
        if self._readiness:
            await self.until_ready(*self._readiness)


class Supervisor:
    """Starts children in sessions of their own, so that Ctrl-C reaches only the coordinator."""

    scratch: Path
    """A private folder that is deleted at the end. Its path is short enough for sockets."""

    def __init__(self, logs: Path | None = None, secrets: Secrets | None = None) -> None:
        """The `secrets` grow by what the children learn, and are masked in the `logs` at last."""
        self._secrets = secrets or Secrets()
        self._logs = logs and logs.absolute()
        self._held = ExitStack()
        self.ports: set[int] = set()
        """All that it has reserved."""
        self._untrusted: list[Child] = []

    def __enter__(self) -> Self:
        self.scratch = Path(tempfile.mkdtemp(prefix="storm-", dir=_temp_folder()))
        self._held.callback(shutil.rmtree, self.scratch, ignore_errors=True)
        self._reaper = self._held.enter_context(
            subprocess.Popen(
                python_module("stagestorm.processes.reaper", str(self.scratch), str(self._logs)),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        )
        self.learned = self.scratch / learned.FILE
        self.learned.touch(0o600)
        self._held.enter_context(self._secrets.following(self.learned))
        if self._logs:
            self._tell_reaper(f"* {json.dumps(self._secrets.values)}")
        return self

    def __exit__(self, *_: object) -> None:
        # Closing the reaper's input ends it. If it is gone already, we finish its work.
        with suppress(BrokenPipeError):
            self._held.close()
        if self._logs and self._reaper.returncode:
            mask_logs(self._logs, self._secrets)

    def log_of(self, name: str) -> Path:
        """It is private until it has been masked."""
        (log := (self._logs or self.scratch) / f"{name}.log").touch(0o600)
        return log

    def trees(self) -> list[ProcessTree]:
        """The process trees that may be running the user's code: all but the `trusted` ones."""
        return [child.tree for child in self._untrusted if not child.ended]

    def reserve_port(self) -> int:
        """A free loopback TCP port that no other run will choose until this one ends.

        The reservation is a UDP socket on the same number: it leaves the TCP port to whoever
        we give it to, and the system releases it however we end.
        """
        for port in random.SystemRandom().sample(_PORTS, 200):
            with ExitStack() as attempt, suppress(OSError):
                attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind((LOOPBACK, port))
                with socket.socket() as trial:
                    trial.bind((LOOPBACK, port))
                self._held.enter_context(attempt.pop_all())
                self.ports.add(port)
                return port
        raise SetupError(f"No free port on {LOOPBACK} from {_PORTS.start} to {_PORTS.stop - 1}.")

    def start(
        self,
        name: str,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        grace_s: float = 3.0,
        trusted: bool = False,
    ) -> AbstractAsyncContextManager[Child]:
        """Run `command`, logging to `NAME.log`; on exit, end it and all that it started.

        `env`, if given, is the child's whole environment. A `trusted` child is a program of our
        own that may reach other machines.
        """
        env = {**(env or os.environ), learned.VARIABLE: str(self.learned)}
        spawn = partial(_spawn, command, env, cwd, self.log_of(name))
        return self._supervising(name, spawn, grace_s, trusted)

    def adopt(self, name: str, pid: int) -> AbstractAsyncContextManager[Child]:
        """As `start`, for a process that Ray started, and that leads a session of its own."""
        return self._supervising(name, lambda _: _Adopted(pid), grace_s=0)

    def keep(self, name: str, command: Sequence[str], *, trusted: bool = False) -> Child:
        """Run `command` in the scratch folder, for as long as the supervisor lasts."""
        log = self.log_of(name)
        spawn = partial(_spawn, command, dict(os.environ), self.scratch, log)
        child = Child(name, log, 0, spawn, self._tell_reaper)
        self._held.callback(child.end_within, 0)
        if not trusted:
            self._untrusted.append(child)
        return child

    @asynccontextmanager
    async def _supervising(
        self, name: str, spawn: Spawn, grace_s: float, trusted: bool = False
    ) -> AsyncIterator[Child]:
        child = Child(name, self.log_of(name), grace_s, spawn, self._tell_reaper)
        if not trusted:
            self._untrusted.append(child)
        try:
            yield child
        finally:
            await child.end()

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode())
            self._reaper.stdin.flush()


def _temp_folder() -> str:
    """The usual one, unless it is too long or another user could swap what we make there."""
    temp = tempfile.gettempdir()
    ways = Path(temp), Path(temp).resolve()
    safe = all(_keeps_others_out(folder) for way in ways for folder in (way, *way.parents))
    return temp if safe and len(os.fsencode(temp)) <= _MAX_TEMP_PATH else "/tmp"


def _keeps_others_out(folder: Path) -> bool:
    """Whether no other user but root can rename an entry of ours."""
    found = folder.stat()
    shared = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not found.st_mode & stat.S_ISVTX
    return found.st_uid in (0, os.geteuid()) and not shared


def _spawn(
    command: Sequence[str], env: Mapping[str, str], cwd: Path | None, log: Path, mark: str
) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env={**env, MARK_VARIABLE: mark},
            cwd=cwd,
            start_new_session=True,
        )
