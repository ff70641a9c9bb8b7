"""What every plan expects, wherever it states no bound of its own."""

from collections.abc import Iterator, Sequence

from stagestorm.judge.expectations import Expectation, Judged
from stagestorm.judge.implied.keeping_up import keeps_up
from stagestorm.judge.implied.outcomes import few_errors, few_fallbacks, no_wrong
from stagestorm.judge.implied.own import MAX_SHARE, own_bounds
from stagestorm.judge.implied.quiet import quiet_requests
from stagestorm.judge.implied.recovering import recovers
from stagestorm.judge.implied.staying_up import never_stuck, up_at_end
from stagestorm.judge.ledger import Ledger

__all__ = ["MAX_SHARE", "judge_implied", "own_bounds"]


def judge_implied(ledger: Ledger, stated: Sequence[Expectation]) -> Iterator[Judged]:
    quiet = quiet_requests(ledger, stated)
    yield from no_wrong(ledger, stated)
    yield from few_errors(quiet, stated)
    yield from few_fallbacks(quiet, stated)
    yield from recovers(ledger, stated)
    yield from up_at_end(quiet, stated)
    yield from never_stuck(quiet, stated)
    yield from keeps_up(ledger, stated)
