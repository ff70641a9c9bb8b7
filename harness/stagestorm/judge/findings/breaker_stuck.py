"""A breaker that keeps a healthy dependency shut out."""

from collections.abc import Iterator

from stagestorm.judge.breakers import Spell, spells
from stagestorm.judge.findings.aftermath import aftermaths
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.summary import Finding
from stagestorm.units import count_of, format_s


def breaker_stuck(ledger: Ledger) -> Iterator[Finding]:
    told: set[Spell] = set()
    for fault, requests in aftermaths(ledger):
        stuck = [spell for spell in open_throughout(requests) if spell not in told]
        told.update(stuck)
        for breaker in sorted({spell.breaker for spell in stuck}):
            actors = sum(spell.breaker == breaker for spell in stuck)
            yield Finding(
                "breaker_stuck",
                f"Breaker {breaker} was still open in {count_of(actors, 'actor')} "
                f"{format_s(round(requests.scope.duration_s, 1))} and "
                f"{count_of(requests.count(), 'request')} after {fault.name} ended. It waits "
                "longer than that to probe, or its probes fail.",
                fault.name,
            )


def open_throughout(requests: Selection) -> list[Spell]:
    """Calls that a fault left hanging may open a breaker only once they time out."""
    scope = requests.scope
    by_s = scope.start_s + min(requests.ledger.outline.timeout_s, scope.duration_s / 4)
    return [
        s for s in requests.ledger.once(spells) if s.opened_s < by_s and s.ended_s > scope.end_s
    ]
