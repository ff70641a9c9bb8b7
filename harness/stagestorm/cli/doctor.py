"""`stagestorm doctor`."""

import asyncio
import os
import platform
import shutil
from importlib.metadata import PackageNotFoundError, version

from stagestorm.engine.service import search_path
from stagestorm.errors import SetupError
from stagestorm.faults.shared_server import inspect_server
from stagestorm.faults.toxiproxy import (
    SETTING,
    download_toxiproxy,
    find_toxiproxy,
    toxiproxy_version,
)
from stagestorm.outcomes import ExitCode
from stagestorm.plan.address import Address
from stagestorm.record.fault_problems import NoProxyMetrics
from stagestorm.report.prometheus import find_prometheus, prometheus_version

_PACKAGES = ("stagestorm", "stageflow-core", "ray", "locust", "chromadb")


def doctor_command(install: bool) -> int:
    """Only what would stop a run is an error. An absent Toxiproxy does not."""
    if install:
        print(f"Installed Toxiproxy at {download_toxiproxy()}")
    lines = {"python": f"{platform.python_version()} on {platform.system()}"}
    code = ExitCode.PASS
    for name in _PACKAGES:
        try:
            lines[name] = version(name)
        except PackageNotFoundError:
            lines[name], code = "not installed. Install Stagestorm again.", ExitCode.BAD_SETUP
    lines["chroma"] = shutil.which("chroma", path=search_path()) or "not found. The demo needs it."
    lines["go"] = shutil.which("go") or "not found. It is needed only to build Toxiproxy."
    try:
        lines["toxiproxy"] = _toxiproxy()
    except SetupError as error:
        lines["toxiproxy"], code = str(error), ExitCode.BAD_SETUP
    lines["prometheus"] = _prometheus()
    for name, text in lines.items():
        print(f"{name:<15} {text}")
    return code


def _prometheus() -> str:
    if found := find_prometheus():
        return f"{found} (version {prometheus_version(found)})"
    return "not found. It is needed only for `run --prometheus`."


def _toxiproxy() -> str:
    found = find_toxiproxy()
    if isinstance(found, Address):
        number, has_metrics = asyncio.run(inspect_server(found))
        running = f"running at {os.environ[SETTING]} (version {number})"
        return running if has_metrics else f"{running}. {NoProxyMetrics()}"
    if found:
        return f"{found} (version {toxiproxy_version(found)})"
    if os.environ.get(SETTING) == "embedded":
        return f"not used: {SETTING} asks for the embedded proxy."
    instead = (
        "The first run builds it with Go" if shutil.which("go") else "The embedded proxy stands in"
    )
    return f"not found. {instead}; `stagestorm doctor --install` downloads it."
