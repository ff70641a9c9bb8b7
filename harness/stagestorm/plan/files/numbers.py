"""Numbers with a decimal point or a decimal comma. A column shows which of them it uses."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stagestorm.plan.files.remarks import quote

_SPACING = (
    " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)
_MAX_NUMBER = 400


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}{_SPACING}][0-9]{{3}})+"
    fraction = rf"[{mark}][0-9]+"
    return re.compile(
        rf"[-+\N{{MINUS SIGN}}]?(?:(?:{whole})(?:{fraction})?|{fraction})(?:[eE][-+]?[0-9]+)?"
    )


def _translation(mark: str, grouping: str) -> dict[int, str | None]:
    dropped = dict.fromkeys(map(ord, grouping + _SPACING))
    return {**dropped, ord(mark): ".", ord("\N{MINUS SIGN}"): "-"}


_WITH_POINT, _FROM_POINT = _pattern(".", ","), _translation(".", ",")
_WITH_COMMA, _FROM_COMMA = _pattern(",", "."), _translation(",", ".")


@dataclass(frozen=True)
class Notation:
    """The decimal marks for which a column has a cell that can be read no other way."""

    point: bool = False
    comma: bool = False
    doubt_points: bool = False
    """Whether `1.234` needs such a cell to be a decimal, as `1,234` always does."""

    @classmethod
    def of(cls, cells: Iterable[str], doubt_points: bool = False) -> "Notation":
        fits = {
            (bool(_WITH_POINT.fullmatch(cell)), bool(_WITH_COMMA.fullmatch(cell))) for cell in cells
        }
        return cls((True, False) in fits, (False, True) in fits, doubt_points)

    def read(self, cell: str) -> int | float | None:
        """None if the cell is no number. Raises ValueError if it could be either of two."""
        if len(cell) > _MAX_NUMBER:
            return None
        cell = unicodedata.normalize("NFKC", cell)
        point = cell.translate(_FROM_POINT) if _WITH_POINT.fullmatch(cell) else None
        comma = cell.translate(_FROM_COMMA) if _WITH_COMMA.fullmatch(cell) else None
        if point and comma and point != comma:
            if self.point == self.comma and (self.comma or self.doubt_points or "," in cell):
                whole, decimal = sorted((point, comma), key=len)
                raise ValueError(
                    f"{quote(cell)} could be {whole} or {decimal}. Write {whole}, or {decimal}0."
                )
            point = None if self.comma else point
        if (plain := point or comma) is None or not math.isfinite(float(plain)):
            return None
        return int(plain) if plain.lstrip("+-").isdecimal() else float(plain)


def from_least(
    numbers: NDArray[np.float64], per_unit: float = 1, digits: int = 9
) -> NDArray[np.float64]:
    """How many units each number is above the least, without the noise of the subtraction."""
    with np.errstate(over="ignore"):
        above: NDArray[np.float64] = np.round((numbers - numbers.min()) / per_unit, digits)
    return above
