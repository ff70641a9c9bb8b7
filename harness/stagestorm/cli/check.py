"""`stagestorm check`."""

from collections.abc import Sequence

from stagestorm.cli.request_counts import request_count_lines
from stagestorm.engine import preflight
from stagestorm.engine.interrupt import Interrupt, Interrupted
from stagestorm.faults.tcp import beyond_embedded
from stagestorm.faults.toxiproxy import embedded_stands_in
from stagestorm.judge.scope import during
from stagestorm.outcomes import ExitCode
from stagestorm.plan.forecast import count_due
from stagestorm.plan.loader import LoadedPlan, PlanSource
from stagestorm.plan.options import Override
from stagestorm.processes.supervisor import Supervisor
from stagestorm.report.tables import Table
from stagestorm.report.terminal import plain_console, print_table
from stagestorm.report.text import printable
from stagestorm.units import count_of, format_number, format_s


def check_command(
    plan: PlanSource, overrides: Sequence[Override], allowed_hosts: Sequence[str]
) -> int:
    interrupt = Interrupt()

    async def check() -> tuple[LoadedPlan, preflight.Tried, list[str]]:
        with Supervisor() as supervisor, interrupt.cancelling():
            runnable = await preflight.load(supervisor, plan, overrides, allowed_hosts)
            counts = [*request_count_lines(runnable)] if allowed_hosts else []
            return runnable.loaded, await preflight.try_code(supervisor, runnable), counts

    try:
        loaded, tried, counts = interrupt.run(check())
    except Interrupted as interrupted:
        return 128 + interrupted.number
    schedule, console = loaded.traffic.schedule, plain_console()
    peak = f", at up to {format_number(schedule.peak_per_s)}/s" if schedule else ""
    cases = (
        ""
        if loaded.plan.load.locustfile
        else f", from {count_of(len(loaded.cases.weights), 'case')}"
    )
    console.print(f"{printable(loaded.plan.name)}: {loaded.traffic}{peak}{cases}.")
    print_table(console, _timeline(loaded))
    console.print()
    for line in (*counts, "") if counts else ():
        console.print(printable(line), soft_wrap=True)
    for remark in loaded.remarks:
        console.print(printable(remark))
    for warning in tried.warnings:
        console.print(f"Warning, with no dependency up: {printable(str(warning))}")
    if (refusals := list(beyond_embedded(loaded.plan.faults))) and embedded_stands_in():
        for refusal in loaded.draft.explain(refusals):
            console.print(f"Warning, it cannot run on this machine: {printable(str(refusal))}")
    if tried.built:
        console.print("The plan is valid, and its target builds.")
    else:
        console.print(
            "The plan is valid. Its target was not built, as that takes the run's set-up."
        )
    return ExitCode.PASS


def _timeline(loaded: LoadedPlan) -> Table:
    windows = sorted(loaded.outline.windows, key=lambda window: window.start_s)
    counts = ["-"] * len(windows)
    if schedule := loaded.traffic.schedule:
        arrivals = schedule.chunks(loaded.cases.deck, loaded.plan.seed)
        counts = [f"{count:,}" for count in count_due(arrivals, [during(w) for w in windows])]
    rows = [
        [w.name, format_s(w.start_s), format_s(w.end_s), count, f"{w.kind}: {w.description}"]
        for w, count in zip(windows, counts, strict=True)
    ]
    return Table(["window", "from", "to", "requests", "what"], rows)
