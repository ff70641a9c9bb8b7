"""What each Prometheus that scrapes has seen, so that none misses a counter's start or end."""

import time
from collections.abc import Callable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from stagestorm.report.metrics.families import Gauge, Key
from stagestorm.report.metrics.tally import Tally

MAX_WAIT_S = 17.0
"""For the last scrape. It is enough for the common interval of 15s."""
_SLACK_S = 2.0


class Scraper(Collector):
    """One connection's view of the metrics.

    `rate` and `increase` take a series' first sample for its starting point, so they would miss
    the burst of errors that brought it into being. A series that is new to a scraper therefore
    reads zero once. Not on a connection's first scrape, though: it may be a Prometheus that has
    reconnected, to which zero would be a reset.
    """

    def __init__(self, tally: Tally, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_prometheus = False
        self.has_totals = False
        """Whether its last scrape held the final totals."""
        self._tally = tally
        self._clock = clock
        self._seen: dict[str, set[Key]] = {}
        self._scraped_at: float | None = None
        self._interval_s: float | None = None

    @property
    def patience_s(self) -> float:
        """How long to wait for it to get the final totals: 0 if it would come too late."""
        if self._scraped_at is None or self._interval_s is None:
            return MAX_WAIT_S
        if self._interval_s <= _SLACK_S:
            return 2 * self._interval_s + _SLACK_S
        wait_s = max(0.0, self._scraped_at + self._interval_s - self._clock()) + _SLACK_S
        return wait_s if wait_s <= MAX_WAIT_S else 0.0

    def collect(self) -> Iterator[Metric]:
        tally, now, final = self._tally, self._clock(), self._tally.final
        if self._scraped_at is not None:
            self._interval_s = now - self._scraped_at
        self._scraped_at = now
        # At the end, only a quick scraper is worth waiting for twice.
        eases_in = self._interval_s is not None and (not final or self._interval_s <= _SLACK_S)
        tally.refresh()
        for family in tally.metrics:
            if family is tally.metrics.complete:
                continue
            values, seen = family.values.copy(), self._seen.setdefault(family.name, set())
            new = values.keys() - seen
            seen |= new
            if new and eases_in and self.is_prometheus and not isinstance(family, Gauge):
                values |= dict.fromkeys(new, family.zero)
                final = False
            yield family.metric(tally.run, values)
        yield tally.metrics.complete.metric(tally.run, {(): final})
        self.has_totals = final
