"""Things worth knowing that no expectation asked about. They never change the verdict."""

from stagestorm.judge.findings.breaker_stuck import breaker_stuck
from stagestorm.judge.findings.coverage import about_the_load, embedded_proxy, errors_not_judged
from stagestorm.judge.findings.event_loop_blocked import event_loop_blocked
from stagestorm.judge.findings.fault_unfelt import fault_unfelt
from stagestorm.judge.findings.memory_leak import memory_leak
from stagestorm.judge.findings.metastable import metastable
from stagestorm.judge.findings.out_of_memory import out_of_memory
from stagestorm.judge.findings.outbound import cold_start, undeclared_servers
from stagestorm.judge.findings.retry_after_ignored import retry_after_ignored
from stagestorm.judge.findings.retry_storm import retry_storm
from stagestorm.judge.findings.work_after_deadline import work_after_deadline
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.summary import Finding

_FINDERS = (
    metastable,
    retry_storm,
    retry_after_ignored,
    breaker_stuck,
    out_of_memory,
    memory_leak,
    event_loop_blocked,
    work_after_deadline,
    undeclared_servers,
    cold_start,
    about_the_load,
    fault_unfelt,
    errors_not_judged,
    embedded_proxy,
)


def findings(ledger: Ledger) -> list[Finding]:
    return [finding for finder in _FINDERS for finding in finder(ledger)]
