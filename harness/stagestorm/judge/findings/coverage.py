"""What the run did not test, or did not judge."""

from collections.abc import Iterator

import numpy as np

from stagestorm.judge.expectations import stated
from stagestorm.judge.implied.own import covered_by, own_bounds
from stagestorm.judge.implied.quiet import caught_in_flight, quiet_requests
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Scope, judged_run
from stagestorm.judge.summary import Finding
from stagestorm.outcomes import FAILED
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
        failed = warmup.count(ledger.ended_in(FAILED))
        yield Finding(
            "warmup",
            f"The first {format_s(outline.warmup_s)} were warm-up: "
            f"{count_of(warmup.count(), 'request')}, of which {failed:,} failed. Only a wrong "
            "answer counts there, and the run's rates and percentiles leave them out.",
        )
    drawn = np.count_nonzero(np.bincount(ledger.case[ledger.select(judged_run(outline)).mask]))
    if drawn < outline.cases:
        yield Finding(
            "cases_not_drawn",
            f"No request that was judged drew {outline.cases - drawn:,} of the "
            f"{count_of(outline.cases, 'case')}. A longer run would reach more.",
        )


def errors_not_judged(ledger: Ledger) -> Iterator[Finding]:
    expectations = stated(ledger.outline)
    quiet = quiet_requests(ledger, expectations)
    excused = ledger.select(quiet.scope).where(~quiet.mask | caught_in_flight(quiet))
    own = own_bounds(expectations, "error_rate", "goodput", "recovery")
    unbounded = ledger.ended_in(FAILED) & ~ledger.harness_failed & ~covered_by(ledger, own)
    if failed := excused.count(unbounded):
        yield Finding(
            "errors_not_judged",
            f"{count_of(failed, 'request')} failed during a fault or in its wake, where the plan "
            "sets no bound on error_rate. One such as 'error_rate < 5% during FAULT' limits them.",
        )


def embedded_proxy(ledger: Ledger) -> Iterator[Finding]:
    if ledger.recording.manifest.proxy == "embedded":
        yield Finding(
            "embedded_proxy",
            "The small embedded proxy stood in for Toxiproxy. To get the real one, run "
            "`stagestorm doctor --install`, and leave STAGESTORM_TOXIPROXY unset.",
        )
