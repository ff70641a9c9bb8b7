"""Whom the target called besides its dependencies, and what the requests before the load met."""

from collections.abc import Iterator

from stagestorm.judge.breakdown import latency_of
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import whole_run
from stagestorm.judge.summary import Finding
from stagestorm.outcomes import FAILED
from stagestorm.record.outbound import listed
from stagestorm.units import format_s

_SLOW_START_MS = 500


def undeclared_servers(ledger: Ledger) -> Iterator[Finding]:
    contacts = ledger.recording.manifest.outbound
    if called := [contact for contact in contacts if contact.fate == "allowed"]:
        yield Finding(
            "undeclared_dependency",
            f"The target also called {listed(called)}. No fault can reach a server until the "
            "plan declares it in `dependencies`.",
        )
    if direct := [contact for contact in contacts if contact.fate == "past_proxy"]:
        yield Finding(
            "past_proxy",
            f"Calls to {listed(direct)} went past that dependency's proxy, so no fault met them. "
            'Give such a client the proxy\'s own address, as in `env: {URL: "http://{host}:{port}"}`.',
        )
    if unknown := [contact for contact in contacts if contact.fate == "unattributed"]:
        yield Finding(
            "unattributed_calls",
            f"Something on this machine called {listed(unknown)} several times during the run, too "
            "briefly to see which program it was. Check that it was not the target.",
        )
    if refused := [contact for contact in contacts if contact.fate == "expected"]:
        yield Finding(
            "expected_refusal", f"Calls to {listed(refused)} were refused, as the plan expects."
        )


def cold_start(ledger: Ledger) -> Iterator[Finding]:
    """What a probe met and the load did not. It is in none of the run's figures."""
    if not (probes := ledger.recording.manifest.probes):
        return
    slowest = max(probes, key=lambda probe: probe.latency_ms)
    failed = [p for p in probes if p.outcome in FAILED and not ledger.ended_in([p.outcome]).any()]
    if failed:
        yield Finding(
            "cold_start",
            f"A single request before the load ended as {failed[0]}. None of the load did, so the "
            "target may not be ready when it starts.",
        )
    elif slowest.latency_ms > _SLOW_START_MS:
        max_ms = latency_of(ledger, ledger.select(whole_run(ledger.outline)).mask).max
        if max_ms is not None and slowest.latency_ms > 2 * max_ms:
            took = format_s(round(slowest.latency_ms / 1000, 1))
            yield Finding(
                "cold_start",
                f"A single request before the load took {took}, far longer than any of the load. "
                "The run's figures leave it out.",
            )
