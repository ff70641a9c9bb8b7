"""What the run did not test, or did not judge."""

from collections.abc import Iterator

import numpy as np

from stagestorm.judge.expectations import stated
from stagestorm.judge.implied import own_bounds
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Scope, judged_run, scope_of
from stagestorm.judge.summary import Finding
from stagestorm.outcomes import FAILED, Outcome
from stagestorm.units import count_of, format_s


def about_the_load(ledger: Ledger) -> Iterator[Finding]:
    outline = ledger.outline
    if outline.closed_loop:
        yield Finding(
            "closed_loop",
            "This load was closed-loop: each user waited for its answer, so a slow target got "
            "fewer requests, and its latency looks better than it would to steady arrivals.",
        )
    if outline.warmup_s:
        warmup = ledger.select(Scope(0.0, outline.warmup_s))
        bad = warmup.count(ledger.ended_in([Outcome.WRONG, *FAILED]))
        yield Finding(
            "warmup",
            f"The first {format_s(outline.warmup_s)} were warm-up, and are left out of the "
            f"verdict: {count_of(warmup.count(), 'request')}, with {bad:,} wrong or failed.",
        )
    drawn = np.count_nonzero(np.bincount(ledger.case[ledger.select(judged_run(outline)).mask]))
    if drawn < outline.cases:
        yield Finding(
            "cases_not_drawn",
            f"No request that was judged drew {outline.cases - drawn:,} of the "
            f"{count_of(outline.cases, 'case')}. A longer run would reach more.",
        )


def errors_not_judged(ledger: Ledger) -> Iterator[Finding]:
    outline = ledger.outline
    if not outline.faults:
        return
    from_s = max(outline.faults[0].start_s, outline.warmup_s)
    requests = ledger.select(Scope(from_s, outline.duration_s))
    for expectation in own_bounds(stated(outline), "error_rate", "goodput", "recovery"):
        requests = requests.where(~ledger.select(scope_of(expectation.clause, outline)).mask)
    if failed := requests.count(ledger.ended_in(FAILED) & ~ledger.trouble):
        yield Finding(
            "errors_not_judged",
            f"{count_of(failed, 'request')} failed once the faults had begun, where the plan sets "
            "no bound on error_rate or recovery. They do not count in the verdict.",
        )


def embedded_proxy(ledger: Ledger) -> Iterator[Finding]:
    if ledger.recording.manifest.proxy == "embedded":
        yield Finding(
            "embedded_proxy",
            "The small embedded proxy stood in for Toxiproxy. To get the real one, run "
            "`stagestorm doctor --install`, and leave STAGESTORM_TOXIPROXY unset.",
        )
