"""The `stagestorm_run` fixture.

pytest imports this in every test suite where Stagestorm is installed, so it has no hooks and
imports nothing of ours until a test asks for the fixture.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from stagestorm.api import Result
    from stagestorm.engine.run import Engine


@pytest.fixture(scope="session")
def _stagestorm_engine() -> Iterator["Engine"]:
    from stagestorm.engine.run import Engine

    with Engine(warm=True) as engine:
        yield engine


@pytest.fixture
def stagestorm_run(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    _stagestorm_engine: "Engine",
) -> Callable[..., "Result"]:
    """Runs a Stagestorm plan on a Ray that all tests share, and fails the test unless it passes.

    def test_survives_an_outage(stagestorm_run):
        stagestorm_run("outage.yaml", overrides={"load.base": "5/s"})
    """
    from stagestorm.api import options_of, run_one
    from stagestorm.errors import SetupError
    from stagestorm.report.html import REPORT
    from stagestorm.report.terminal import summary_text
    from stagestorm.report.text import one_line

    def run(
        plan: str | Path | Mapping[str, Any],
        *,
        check: bool = True,
        out: str | Path | None = None,
        overrides: Mapping[str, Any] | None = None,
        allow_hosts: Collection[str] = (),
        metrics_port: int | None = None,
        ray: str | None = None,
    ) -> "Result":
        __tracebackhide__ = True
        if not isinstance(plan, Mapping) and (beside := request.path.parent / plan).is_file():
            plan = beside
        out = out or tmp_path_factory.mktemp("stagestorm")
        try:
            options = options_of(out, overrides, allow_hosts, metrics_port, ray)
            result, summary = run_one(plan, options, _stagestorm_engine)
        except SetupError as error:
            message = f"The plan could not be run.\n{error}"
        else:
            if result.passed or not check:
                return result
            # pytest's short summary shows only the first line.
            headline = one_line(f"{result.verdict}: {' '.join(result.reasons)}")
            message = f"{headline}\n{summary_text(summary)}Report: {result.folder / REPORT}"
        pytest.fail(message, pytrace=False)

    return run
