"""The stretches of a run that are compared."""

from dataclasses import replace

from stagestorm.judge.scope import Scope, after, during, judged_run
from stagestorm.judge.slips import SLIP_S
from stagestorm.record.manifest import Outline

Scopes = dict[str | None, Scope]


def window_names(outline: Outline) -> list[str]:
    """Of the plan's own windows that outlast the warm-up."""
    return [window.name for window in outline.windows if window.end_s > outline.warmup_s]


def scopes_of(outline: Outline) -> Scopes:
    """The whole run, each window, and the time around the faults, all less the warm-up.

    In a phase that holds a fault, the fault's errors and delays would drown any new ones.
    """

    def judged(scope: Scope) -> Scope:
        return replace(scope, start_s=max(scope.start_s, outline.warmup_s))

    scopes: Scopes = {None: judged_run(outline)}
    scopes |= {name: judged(during(outline.window(name))) for name in window_names(outline)}
    faults = sorted(outline.faults, key=lambda fault: fault.start_s)
    around = {f"before {first.name}": Scope(0.0, first.start_s) for first in faults[:1]}
    for fault in faults:
        # It may be lifted a little late, which is none of the target's doing.
        around[f"after {fault.name}"] = replace(after(fault, outline), start_s=fault.end_s + SLIP_S)
    for name, scope in around.items():
        if judged(scope).duration_s and judged(scope) not in scopes.values():
            scopes.setdefault(name, judged(scope))
    return scopes
