"""Runs a ready plan for real, as a user would."""

from command import Command


def run_mission(folder, name, variant="hardened", *flags):
    arguments = ("run", name, "--out", "out", "--set", f"target.args.variant={variant}")
    return Command(folder, *arguments, *flags).finish()


def broken(run):
    """The texts of the expectations that failed."""
    return {e["text"] for e in run.summary["expectations"] if e["verdict"] == "fail"}
