"""Fixtures that all the tests share."""

import asyncio
import os
import signal
import sys

import pytest
from hypothesis import settings

from stagestorm.engine.cluster import WarmRay
from stagestorm.processes.supervisor import Supervisor

# Pytest shows the values in a failed assert only in test files, and in the modules named here.
pytest.register_assert_rewrite("cluster", "command", "namespace", "pages", "processes", "rehearsal")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


_WARM_RAY = pytest.StashKey[WarmRay]()


def pytest_configure(config):
    config.stash[_WARM_RAY] = warm_ray = WarmRay()
    config.add_cleanup(warm_ray.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a module's fixture go to one worker, so that it is set up once."""
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        if any(each[-1].scope == "module" for each in definitions):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A long test's runs use the warm Ray, unless it is marked `cold`."""
    from command import Command

    warm = item.get_closest_marker("long") and not item.get_closest_marker("cold")
    Command.warm_ray = item.config.stash[_WARM_RAY] if warm and sys.platform == "linux" else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With STAGESTORM_NO_SKIPS set, as in CI, a test that skips has failed."""
    report = yield
    if report.skipped and os.environ.get("STAGESTORM_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"Skipped where every test must run: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _sigint_as_at_a_terminal():
    """A script's background job ignores SIGINT, and so would every process that a test starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(scope="session")
def toxiproxy():
    """The real Toxiproxy server's binary."""
    from stagestorm.faults.tcp.install import obtain_toxiproxy

    with Supervisor() as supervisor:
        binary = asyncio.run(obtain_toxiproxy(supervisor, print))
    if binary is None:
        pytest.skip("Toxiproxy was not found: install Go, or run `stagestorm doctor --install`")
    return binary
