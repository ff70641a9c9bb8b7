"""Actors that were ended for passing their memory limit."""

from collections.abc import Iterator

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.summary import Finding
from stagestorm.record.events import ACTOR_OUT_OF_MEMORY
from stagestorm.units import count_of, format_s


def out_of_memory(ledger: Ledger) -> Iterator[Finding]:
    if len(at_s := ledger.events_of(ACTOR_OUT_OF_MEMORY)["at_s"]):
        first_s = float(at_s.min())
        active = [f.name for f in ledger.outline.faults if f.start_s <= first_s <= f.end_s]
        during = f", during {' and '.join(active)}" if active else ""
        yield Finding(
            "out_of_memory",
            f"An actor passed its memory limit and was ended {count_of(len(at_s), 'time')}, "
            f"first at {format_s(round(first_s, 1))}{during}.",
        )
