"""`stagestorm.run`, and the `Result` that it returns."""

import signal
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.engine.run import Engine
from stagestorm.engine.session import plans_in, run_plans
from stagestorm.errors import SetupError
from stagestorm.judge.summary import Summary
from stagestorm.plan.address import checked_hosts
from stagestorm.plan.loader import PlanSource
from stagestorm.plan.options import Options, overrides_of
from stagestorm.report.progress import Progress


@dataclass(frozen=True)
class Result:
    """What `stagestorm.run` returns. It is true only if the run passed."""

    verdict: str
    """`pass`, `fail` or `inconclusive`."""
    exit_code: int
    reasons: list[str]
    """Why it is not a pass; empty if it is."""
    folder: Path
    summary: dict[str, Any] = field(repr=False)
    """The contents of `summary.json`."""

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed


def run(
    plan: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    allow_hosts: Collection[str] = (),
    metrics_port: int | None = None,
    ray: str | None = None,
) -> Result:
    """Run a plan, given as a path, the name of a ready plan or a mapping. It prints nothing.

        result = stagestorm.run("plan.yaml", overrides={"target.actors": 4})
        assert result.passed, result.reasons

    The keywords are the command's `--out`, `--set`, `--allow-host`, `--metrics-port` and `--ray`.
    Raises SetupError for a bad plan or set-up. On Ctrl-C it cleans up and saves what ran, and
    then lets the KeyboardInterrupt through.
    """
    return run_one(plan, options_of(out, overrides, allow_hosts, metrics_port, ray), Engine())[0]


def options_of(
    out: str | Path | None,
    overrides: Mapping[str, Any] | None,
    allow_hosts: Collection[str],
    metrics_port: int | None,
    ray: str | None,
) -> Options:
    try:
        hosts = checked_hosts([allow_hosts] if isinstance(allow_hosts, str) else allow_hosts)
    except SetupError as error:
        raise SetupError(*(f"allow_hosts: {problem}" for problem in error.problems)) from None
    return Options(
        out=None if out is None else Path(out),
        overrides=overrides_of(overrides or {}),
        allowed_hosts=hosts,
        metrics_port=metrics_port,
        ray=ray,
    )


def run_one(plan: PlanSource, options: Options, engine: Engine) -> tuple[Result, Summary]:
    if (count := len(plans_in(plan))) > 1:
        raise SetupError(f"{plan} stands for {count} plans. Run each of them in turn.")
    judged: list[tuple[Path, Summary]] = []
    interrupt = Interrupt()
    running = run_plans(
        [plan], options, Progress(), interrupt, lambda *ended: judged.append(ended), engine=engine
    )
    with suppress(Interrupted):
        interrupt.run(running)
    if interrupt.number:
        signal.raise_signal(interrupt.number)
    if not judged:
        raise KeyboardInterrupt
    ((folder, summary),) = judged
    verdict, reasons = str(summary.verdict), summary.reasons
    return Result(
        verdict, summary.exit_code, reasons, folder.absolute(), summary.as_json()
    ), summary
