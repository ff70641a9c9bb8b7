"""Keeps the recent rows of a run in progress, and makes a recording of them for the judge."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stagestorm.record.manifest import Manifest, Outline
from stagestorm.record.reader import Recording
from stagestorm.record.rows import Sink
from stagestorm.record.tables import Writer


class RecentRows(Sink):
    """Keeps the rows that arrived in the last `keep_s`. If that is 0, it keeps none."""

    def __init__(self, keep_s: float) -> None:
        self.keep_s = keep_s
        self.first_request_at = math.inf
        self._batches: deque[tuple[float, str, Sequence[Any]]] = deque()

    def add(self, table: str, rows: Sequence[Any]) -> None:
        if rows and self.keep_s:
            self._batches.append((now := time.monotonic(), table, rows))
            if table == "requests":
                self.first_request_at = min(self.first_request_at, now)
            while self._batches[0][0] < now - self.keep_s:
                self._batches.popleft()

    def between(self, from_at: float, to_at: float) -> "Excerpt":
        """The rows that arrived in that time."""
        tables: defaultdict[str, list[Any]] = defaultdict(list)
        for arrived_at, table, rows in self._batches:
            if from_at <= arrived_at < to_at:
                tables[table].extend(rows)
        return Excerpt(tables)


@dataclass(frozen=True)
class Excerpt:
    tables: defaultdict[str, list[Any]]

    def saved(self, folder: Path, outline: Outline, origin_at: float) -> Recording:
        """Makes a recording in memory. It renumbers the requests, as ids must have no gaps."""
        requests, tables = self.tables["requests"], self.tables
        ids = {row.id: position for position, row in enumerate(requests)}
        outline = replace(outline, scheduled=len(requests))
        with Writer(None, outline, origin_at) as writer:
            writer.requests([row._replace(id=ids[row.id]) for row in requests])
            writer.stages(
                [r._replace(request=ids[r.request]) for r in tables["stages"] if r.request in ids]
            )
            writer.events([row._replace(request=ids.get(row.request)) for row in tables["events"]])
            writer.resources(tables["resources"])
            writer.calls(tables["calls"])
        return Recording(folder, Manifest(plan=outline), writer.in_memory())
