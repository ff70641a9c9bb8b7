"""Starts one of a plan's `services` and waits until it is ready."""

import asyncio
import os
import shutil
import sys
import sysconfig
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from stagestorm.errors import SetupError, suggest
from stagestorm.outbound.inprocess.policy import POLICY_VARIABLE, guarded_python_path
from stagestorm.plan.dependencies import Service
from stagestorm.processes.supervisor import LOOPBACK, Child, Supervisor

_PROBE_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Running:
    process: Child
    port: int | None


def search_path() -> str:
    """PATH, after the programs installed beside Stagestorm, so its venv need not be active."""
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def fill(template: str, **values: object) -> str:
    """Replaces only the names given, so other braces, such as JSON's, are left alone."""
    for name, value in values.items():
        template = template.replace(f"{{{name}}}", str(value))
    return template


def port_for(supervisor: Supervisor, service: Service) -> int | None:
    return service.port or (supervisor.reserve_port() if service.listens else None)


@asynccontextmanager
async def start_service(
    supervisor: Supervisor,
    name: str,
    service: Service,
    folder: Path,
    *,
    port: int | None = None,
    inherited: Mapping[str, str] | None = None,
) -> AsyncIterator[Running]:
    """`folder` is the plan's, and is the service's working folder.

    Give `port` if `port_for` has chosen it already. The service's own `env` outranks `inherited`.
    """
    if service.port and await answers(LOOPBACK, service.port):
        raise SetupError(f"port {service.port} is in use. Free it, or let {{port}} pick one.")
    port = port or port_for(supervisor, service)
    data = supervisor.scratch / name
    data.mkdir()
    values = {"port": port, "host": LOOPBACK, "dir": data, "python": sys.executable}
    command = [fill(word, **values) for word in service.command]
    env = {**os.environ, "PATH": search_path(), **(inherited or {})}
    env |= {variable: fill(value, **values) for variable, value in service.env.items()}
    if POLICY_VARIABLE in env:
        env["PYTHONPATH"] = guarded_python_path(env)
    _require_program(command[0], env["PATH"])
    async with supervisor.start(name, command, env=env, cwd=folder) as child:
        if port is not None:
            await child.until_ready(
                lambda: answers(LOOPBACK, port, service.ready), service.timeout_s
            )
        yield Running(child, port)


async def answers(host: str, port: int, path: str | None = None) -> bool:
    """Whether the port accepts a connection and, given a path, answers a GET with 2xx or 3xx."""
    with suppress(OSError, TimeoutError, ValueError):
        async with asyncio.timeout(_PROBE_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(host, port)
            with closing(writer):
                if path is None:
                    return True
                head = f"GET {path} HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: close\r\n\r\n"
                writer.write(head.encode())
                return (await reader.readline()).partition(b" ")[2].startswith((b"2", b"3"))
    return False


def _require_program(program: str, path: str) -> None:
    if os.sep not in program and not shutil.which(program, path=path):
        folders = [Path(folder) for folder in path.split(os.pathsep) if Path(folder).is_dir()]
        known = [file.name for folder in folders for file in folder.glob(f"{program[:1]}*")]
        hint = suggest(program, known)
        hint = hint if hint.startswith("Did") else "Install it, or give its path."
        raise SetupError(f"the program '{program}' is not on PATH. {hint}")
