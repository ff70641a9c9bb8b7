"""One run's figures over time, for the charts."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Floats
from stagestorm.search.compare.readings import PERCENTS, Timed


@dataclass(frozen=True)
class Traces:
    """For each metric, and stage or dependency, a value in each bin of time, or NaN."""

    edges_s: Floats
    lines: dict[tuple[str, str | None], Floats] = field(default_factory=dict)

    def share(self, metric: str, hits: Timed) -> None:
        found = [part.mean() * 100 if len(part) else np.nan for part in self._by_bin(hits)]
        self.lines[metric, None] = np.array(found)

    def latency(self, stage: str | None, times_ms: Timed, prefix: str = "") -> None:
        gap, bins = [np.nan] * len(PERCENTS), pairwise(times_ms.due_s.searchsorted(self.edges_s))
        found = [times_ms.samples(start, end).shown(PERCENTS) or gap for start, end in bins]
        for percent, line in zip(PERCENTS, np.array(found).T, strict=True):
            self.lines[f"{prefix}p{percent}", stage] = line

    def goodput(self, ended_s: Floats) -> None:
        self.lines["goodput", None] = np.histogram(ended_s, self.edges_s)[0] / np.diff(self.edges_s)

    def calls(self, dependency: str, at_s: Floats) -> None:
        self.lines["calls", dependency] = np.histogram(at_s, self.edges_s)[0] / np.diff(
            self.edges_s
        )

    def memory(self, ledger: Ledger) -> None:
        samples = ledger.recording.read("resources", ["at_s", "rss_bytes"], {"role": ["actor"]})
        if len(samples) and not ledger.outline.remote:
            samples = samples.sort_values("at_s")
            sizes = Timed(samples["at_s"].to_numpy(), samples["rss_bytes"].to_numpy(np.float64))
            peaks = [part.max() if len(part) else np.nan for part in self._by_bin(sizes)]
            self.lines["peak_memory", None] = np.array(peaks)

    def _by_bin(self, timed: Timed) -> list[Floats]:
        edges = timed.due_s.searchsorted(self.edges_s)
        return [np.asarray(timed.values[start:end], np.float64) for start, end in pairwise(edges)]
