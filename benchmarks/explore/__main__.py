"""Measures `stagestorm explore` on pipelines with planted flaws. By default it only replays."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.explore import live, store, tables
from benchmarks.explore.planted import FLAWS, Flaw
from benchmarks.explore.record import record
from benchmarks.explore.replay import BUDGET_S, NotRecorded
from benchmarks.processes import NotMeasured
from benchmarks.results import markdown

STEPS = ("flawed", "trials", "twin")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.explore", description=__doc__)
    add = parser.add_argument
    add("flaws", nargs="*", metavar="FLAW", help=f"any of {', '.join(FLAWS)}; by default all")
    add("--record", nargs="*", choices=STEPS, help="first run these for real; by default all")
    add("--until-found", action="store_true", help="end a flawed run at its first discovery")
    add("--twin-budget", type=float, default=BUDGET_S, metavar="SECONDS")
    add("--sample", type=int, default=10, metavar="N", help="check each inference on N trials")
    add("--keep", type=Path, metavar="FOLDER", help="where to keep the runs")
    options = parser.parse_args()
    if unknown := [name for name in options.flaws if name not in FLAWS]:
        parser.error(f"no flaw is called {unknown[0]}. Choose from {', '.join(FLAWS)}.")
    flaws = [FLAWS[name] for name in options.flaws or FLAWS]
    try:
        if options.record is not None:
            with tempfile.TemporaryDirectory() as temporary:
                out = Path(options.keep or temporary, time.strftime("%Y%m%d-%H%M%S")).absolute()
                for flaw in flaws:
                    _record(flaw, out, options)
        return _report(flaws)
    except NotMeasured as why:
        _say(str(why))
        return 3


def _record(flaw: Flaw, out: Path, options: argparse.Namespace) -> None:
    for step in (step for step in STEPS if step in (options.record or STEPS)):
        _say(f"{flaw.name}: {step}")
        folder = out / f"{flaw.name}-{step}"
        if step == "flawed":
            run, trials = live.explore_flawed(flaw, folder, BUDGET_S, options.until_found)
            store.write_run(flaw.name, run)
            store.write_trials(flaw.name, trials)
        elif step == "trials":
            record(flaw, folder, options.sample, _say)
        else:
            store.write_run(flaw.name, live.explore_twin(flaw, folder, options.twin_budget))


def _report(flaws: list[Flaw]) -> int:
    results, compared = store.read_live(), []
    print(tables.flawed_table(flaws, results), tables.twins_table(flaws, results), sep="\n\n")
    for flaw in flaws:
        try:
            compared.append(tables.Compared.of(flaw, store.read_trials(flaw.name)))
        except NotRecorded as error:
            raise NotMeasured(f"{error} Run this with `{flaw.name} --record trials`.") from None
    goals = tables.goals(flaws, results, compared)
    rows = [[row.what, f"{row.figure:.2g}", str(row.goal), row.verdict] for row in goals]
    print("", tables.replay_table(compared), "", sep="\n")
    print(markdown(["Measure", "Figure", "Goal", ""], rows))
    return int(any(row.verdict == "MISSED" for row in goals))


def _say(line: str) -> None:
    print(line, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
