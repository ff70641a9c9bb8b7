"""Runs the real command on a flawed pipeline, and on its twin."""

import signal
import time
from pathlib import Path

import msgspec

from benchmarks.explore.planted import RECOVERY_S, TWIN, Flaw
from benchmarks.explore.store import Find, FlawedRun, Recorded, TwinRun
from benchmarks.processes import module, started
from stagestorm.search.explore.conclusion import ExploreReport, ReportedDiscovery
from stagestorm.search.explore.model import Candidate
from stagestorm.search.explore.run import REPORT_FILE

_AS_TWIN = ("--set", "{}={}".format(*TWIN).lower())


def explore_flawed(
    flaw: Flaw, out: Path, budget_s: float, until_found: bool
) -> tuple[FlawedRun, list[Recorded]]:
    """With the trials that a replay can use."""
    report = _explore(flaw, out, budget_s, until_found)
    find = _checked(report.discoveries[0], out) if report.discoveries else None
    trials = [
        Recorded("live", trial.candidate, trial.observation)
        for trial in report.trials
        if trial.purpose in ("healthy", "hunt", "watch")
    ]
    return FlawedRun(budget_s, report.spent_s, find, _reported(report)[bool(find) :]), trials


def explore_twin(flaw: Flaw, out: Path, budget_s: float) -> TwinRun:
    report = _explore(flaw, out, budget_s, False, *_AS_TWIN)
    covered, untried = report.coverage.covered, report.coverage.untried
    return TwinRun(budget_s, report.exit_code, _reported(report), covered, untried)


def _explore(
    flaw: Flaw, out: Path, budget_s: float, until_found: bool, *more: str
) -> ExploreReport:
    limits = ("--budget", f"{budget_s}s", "--recovery", f"{RECOVERY_S}s")
    with started(module("stagestorm", "explore", flaw.plan, "--out", out, *limits, *more)) as child:
        while until_found and child.process.poll() is None:
            if (report := _report(out)) and report.discoveries:
                child.process.send_signal(signal.SIGINT)
                break
            time.sleep(0.2)
        child.process.communicate()
        if not (report := _report(out)) or report.ended in ("running", "error"):
            raise child.failure()
    return report


def _report(out: Path) -> ExploreReport | None:
    path = out / REPORT_FILE
    return msgspec.json.decode(path.read_bytes(), type=ExploreReport) if path.exists() else None


def _checked(found: ReportedDiscovery, out: Path) -> Find:
    def run(folder: str, *more: str) -> int:
        command = module("stagestorm", "run", out / found.plan, "--out", out / folder, *more)
        with started(command) as child:
            child.process.communicate()
            return int(child.process.returncode)

    return Find(
        found.symptom,
        Candidate(found.faults, found.load),
        found.first_trial,
        max(found.confirmed_in),
        found.confirmed_after_s,
        exit_code=run("as-it-stands"),
        twin_exit_code=run("on-the-twin", *_AS_TWIN),
    )


def _reported(report: ExploreReport) -> list[str]:
    return [
        *(f"{d.symptom} under {Candidate(d.faults, d.load)}" for d in report.discoveries),
        *(f"suspected {s.symptom} under {Candidate(s.faults, s.load)}" for s in report.suspects),
    ]
