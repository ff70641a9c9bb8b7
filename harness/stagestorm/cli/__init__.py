"""The command line. Each command imports what it needs when it runs, to keep --help quick."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from stagestorm.cli import flags
from stagestorm.cli.capacity import capacity
from stagestorm.cli.compare import compare
from stagestorm.cli.exits import exit_codes
from stagestorm.cli.explore import explore
from stagestorm.cli.flags import complete_plan
from stagestorm.cli.usage import WithOutputs

app = typer.Typer(
    help="Load and chaos testing for LLM and RAG pipelines that also checks the answers.\n\n"
    "Start with: stagestorm run demo",
    epilog="Exit codes: 0 pass, 1 fail, 2 bad plan or set-up, 3 inconclusive, "
    "130 or 143 interrupted.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PLAN_HELP = "A plan file, or the name of a ready plan."
_PLANS_HELP = "A plan file, a folder of them, or the name of a ready plan or group."


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"stagestorm {version('stagestorm')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command(cls=WithOutputs)
def run(
    plans: Annotated[
        list[str] | None,
        typer.Argument(metavar="PLAN", help=_PLANS_HELP, autocompletion=complete_plan),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A new folder for the run. Default: runs/TIME-NAME."),
    ] = None,
    pipeline: flags.Pipeline = None,
    function: flags.Function = None,
    url: flags.Url = None,
    cases: flags.Cases = None,
    load: flags.Load = None,
    base: flags.Base = None,
    duration: flags.Duration = None,
    overrides: flags.Overrides = None,
    allowed_hosts: flags.AllowedHosts = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(metavar="PORT", help="Where to serve /metrics. Default: 9464, if it is free."),
    ] = None,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Start a local Prometheus, and keep its data.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Serve the report live, on loopback.")
    ] = False,
    ray: flags.Ray = None,
    junit: flags.Junit = None,
    markdown: flags.Markdown = None,
    as_json: flags.Json = False,
) -> None:
    """Run plans, and exit with the verdict.

    With --pipeline, --function or --url, no plan file is needed.
    """
    with exit_codes():
        from stagestorm.cli.outputs import Outputs
        from stagestorm.cli.run import run_command
        from stagestorm.plan.options import Options

        given = flags.PlanFlags(pipeline, function, url, cases, load, base, duration, overrides)
        options = Options(out, (), allowed_hosts or [], metrics_port, prometheus, watch, ray)
        outputs = Outputs(junit, markdown, as_json)
        raise typer.Exit(run_command(plans or [], given, options, outputs))


@app.command()
def check(
    plan: Annotated[
        str | None, typer.Argument(metavar="PLAN", help=_PLAN_HELP, autocompletion=complete_plan)
    ] = None,
    pipeline: flags.Pipeline = None,
    function: flags.Function = None,
    url: flags.Url = None,
    cases: flags.Cases = None,
    load: flags.Load = None,
    base: flags.Base = None,
    duration: flags.Duration = None,
    overrides: flags.Overrides = None,
    allowed_hosts: flags.AllowedHosts = None,
) -> None:
    """Validate a plan and print its timeline, with no load."""
    with exit_codes():
        from stagestorm.cli.check import check_command

        given = flags.PlanFlags(pipeline, function, url, cases, load, base, duration, overrides)
        (source,) = given.sources([plan] if plan else [])
        raise typer.Exit(check_command(source, given.overrides(), allowed_hosts or []))


@app.command()
def init(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="module:name, file.py:name or a URL.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write it. Default: plan.yaml.")
    ] = None,
    allowed_hosts: flags.AllowedHosts = None,
) -> None:
    """Write a starter plan for your target."""
    with exit_codes():
        from stagestorm.cli.init import init_command

        raise typer.Exit(init_command(target, out, allowed_hosts or []))


@app.command()
def schema() -> None:
    """Print the JSON Schema of plans, for your editor."""
    with exit_codes():
        from stagestorm.plan.json_schema import schema_text

        print(schema_text(), end="")


@app.command()
def schedule(
    plans: Annotated[
        list[str], typer.Argument(metavar="PLAN", help=_PLANS_HELP, autocompletion=complete_plan)
    ],
    cron: Annotated[str, typer.Option(metavar="EXPR", help="When to run, as in '30 2 * * *'.")],
    timezone: Annotated[
        str, typer.Option(metavar="ZONE", help="The zone that EXPR is in.")
    ] = "UTC",
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where the runs and their history go.")
    ] = Path("runs/scheduled"),
    on_failure: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="A shell command to call when a run does not pass."),
    ] = None,
    runs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after N runs.")] = None,
    overrides: flags.Overrides = None,
    allowed_hosts: flags.AllowedHosts = None,
) -> None:
    """Run plans unattended, on a cron expression."""
    with exit_codes():
        from stagestorm.cli.schedule import schedule_command
        from stagestorm.cli.scheduler import Cron

        when, given = Cron.parse(cron, timezone), (overrides or [], allowed_hosts or [])
        raise typer.Exit(schedule_command(plans, when, out, on_failure, runs, *given))


@app.command(cls=WithOutputs)
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN", help="A run folder.")],
    junit: flags.Junit = None,
    markdown: flags.Markdown = None,
    as_json: flags.Json = False,
) -> None:
    """Judge and render saved runs again."""
    with exit_codes():
        from stagestorm.cli.outputs import Outputs
        from stagestorm.cli.run import report_command

        raise typer.Exit(report_command(folders, Outputs(junit, markdown, as_json)))


app.command()(capacity)
app.command()(explore)
app.command(cls=WithOutputs)(compare)


@app.command("list")
def list_plans() -> None:
    """List the ready plans and load profiles."""
    with exit_codes():
        from stagestorm.cli.ready import list_command

        list_command()


@app.command()
def boards(
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder to write them to.")],
    metrics_port: Annotated[
        int, typer.Option(metavar="PORT", help="Where runs serve /metrics.")
    ] = 9464,
) -> None:
    """Write out the Grafana boards, and Prometheus's scrape config and rules."""
    with exit_codes():
        from stagestorm.cli.boards import boards_command

        boards_command(out, metrics_port)


@app.command()
def doctor(
    install: Annotated[
        bool, typer.Option("--install", help="Download Toxiproxy's release into your cache.")
    ] = False,
) -> None:
    """Show which outside programs were found."""
    with exit_codes():
        from stagestorm.cli.doctor import doctor_command

        raise typer.Exit(doctor_command(install))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    app(prog_name="stagestorm")
