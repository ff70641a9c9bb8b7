"""What a measure finds, and how it is shown."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Goal(NamedTuple):
    bound: Literal["at least", "at most", "under"]
    value: float
    unit: str

    def met_by(self, figure: float) -> bool:
        if self.bound == "under":
            return figure < self.value
        return figure >= self.value if self.bound == "at least" else figure <= self.value

    def __str__(self) -> str:
        return f"{self.bound} {self.value:,g}{self.unit}"


@dataclass(frozen=True)
class Row:
    """`figure` is what the goal bounds, in its unit. None is not measured, and meets no goal."""

    what: str
    goal: Goal | None
    figure: float | None
    ours: str = ""
    theirs: str = ""

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        if self.goal is None:
            return "shown"
        return "met" if self.goal.met_by(self.figure) else "MISSED"

    @property
    def cells(self) -> list[str]:
        figure = ""
        if self.figure is not None:
            digits = 0 if abs(self.figure) >= 100 else 2
            figure = f"{self.figure:,.{digits}f}{self.goal.unit if self.goal else 'x'}"
        return [self.what, self.ours, self.theirs, figure, str(self.goal or ""), self.verdict]


def table(rows: list[Row]) -> str:
    head = ["Measure", "Stagestorm", "Against", "Figure", "Goal", ""]
    return markdown(head, [row.cells for row in rows])


def markdown(head: list[str], rows: list[list[str]]) -> str:
    """A table with its columns aligned."""
    lines = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
