"""The routing confusion matrix: the route that each case expects, against the one it got."""

import json
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagestorm.judge.routing import ROUTE_CHECK
from stagestorm.outcomes import Outcome
from stagestorm.record.events import ROUTE_DECIDED
from stagestorm.record.manifest import Outline
from stagestorm.record.reader import Labels
from stagestorm.report.html.bins import OTHERS, numbered, numbers

_MAX_UNEXPECTED = 200
_MAX_ROWS = 16
_MAX_COLUMNS = 20
_MAX_ROUTERS = 8
_AT_A_TIME = 1_000_000


@dataclass(frozen=True)
class MatrixRow:
    route: str
    counts: list[int]
    """For each of the matrix's columns."""
    right: int
    routed: int
    unseen: int


@dataclass(frozen=True)
class Matrix:
    columns: list[str]
    rows: list[MatrixRow]
    routes: int
    """How many routes are expected. If too many, the rows are those most often missed."""


class MatrixBuilder:
    """It numbers routes from 1, the expected ones first. 0 stands for no route."""

    def __init__(self, outline: Outline, requests: int) -> None:
        self._numbers = {name: number for number, name in enumerate(["", *outline.routes])}
        self._expected_routes = len(outline.routes)
        self._max_routes = len(self._numbers) + _MAX_UNEXPECTED
        last_case = max((max(cases, default=0) for cases in outline.routes.values()), default=0)
        kind = np.min_scalar_type(self._max_routes)
        # A case beyond those that expect a route is looked up in the spare last place.
        self._by_case = np.zeros(last_case + 2, kind)
        for route, cases in outline.routes.items():
            self._by_case[cases] = self._numbers[route]
        self._expected, self._checked = np.zeros(requests, kind), np.zeros(requests, kind)
        self._failed_check = np.zeros(requests, bool)
        self._decided: dict[str, NDArray[np.unsignedinteger]] = {}

    def requests(self, batch: pa.RecordBatch) -> None:
        """Records what each route check found. Only an `ok` outcome shows that the check passed."""
        ids, cases = batch["id"].to_numpy(), batch["case"].to_numpy()
        expected = self._expected[ids] = self._by_case[np.clip(cases, -1, len(self._by_case) - 1)]
        self._checked[ids] = expected * Labels.of(batch["outcome"]).among([Outcome.OK])
        kinds = Labels.of(batch["kind"])
        failed = kinds.among([*filter(ROUTE_CHECK.fullmatch, kinds.names[:-1])])
        got = Labels.of(batch["got"].filter(failed))
        got = got._replace(names=[_unquoted(name or "") or OTHERS for name in got.names])
        self._checked[ids[failed]] = numbered(got, self._numbers, self._max_routes)
        self._failed_check[ids[failed]] = True

    def events(self, batch: pa.RecordBatch) -> None:
        """A conversation is routed at each turn, and each router's last decision counts."""
        requests = numbers(batch, "request")
        kept = Labels.of(batch["type"]).among([ROUTE_DECIDED]) & (requests < len(self._expected))
        ids, routers = requests[kept].astype(int), Labels.of(batch["subject"]).where(kept)
        chosen = Labels.of(batch["value"]).where(kept)
        chosen = chosen._replace(names=[name or OTHERS for name in chosen.names])
        routes = numbered(chosen, self._numbers, self._max_routes)
        for code in np.unique(routers.codes):
            router, own = routers.names[code] or "", routers.codes == code
            if router not in self._decided:
                router = router if len(self._decided) < _MAX_ROUTERS else OTHERS
                self._decided.setdefault(router, np.zeros_like(self._expected))
            self._decided[router][ids[own]] = routes[own]

    def matrix(self) -> Matrix:
        expected, names = self._expected, list(self._numbers)
        chosen = self._checked.copy()
        # With several routers, one that chose as expected counts. A failed check overrides all.
        for decided in self._decided.values():
            np.copyto(chosen, decided, where=(decided > 0) & ~self._failed_check)
        for decided in self._decided.values():
            np.copyto(chosen, decided, where=(decided == expected) & ~self._failed_check)
        counts = np.zeros((self._expected_routes + 1, len(names)), dtype=int)
        for start in range(0, len(chosen), _AT_A_TIME):
            part = slice(start, start + _AT_A_TIME)
            pairs = expected[part].astype(int) * len(names) + chosen[part]
            np.add.at(counts.reshape(-1), pairs, 1)

        routed = counts[:, 1:].sum(axis=1)
        worst = sorted(range(1, len(counts)), key=lambda row: counts[row, row] - routed[row])
        rows = sorted(worst[:_MAX_ROWS], key=names.__getitem__)
        totals = counts[rows].sum(axis=0)
        others = [n for n in np.argsort(-totals).tolist() if n and totals[n] and n not in rows]
        columns = [n for n in [*rows, *others] if names[n] != OTHERS][:_MAX_COLUMNS]
        cells, headings = counts[:, columns], [names[n] for n in columns]
        if (rest := routed - cells.sum(axis=1))[rows].any():
            cells, headings = np.column_stack([cells, rest]), [*headings, OTHERS]
        lines = [
            MatrixRow(
                names[n], cells[n].tolist(), *map(int, (counts[n, n], routed[n], counts[n, 0]))
            )
            for n in rows
        ]
        return Matrix(headings, lines, self._expected_routes)


def _unquoted(got: str) -> str:
    """A check shows a string as JSON."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(got), str):
            return value
    return got
