"""Numbers as spreadsheets write them, with either decimal mark."""

import math
import re
from typing import Literal, TypeAlias

Mark: TypeAlias = Literal[".", ","]

_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_TYPOGRAPHY = str.maketrans("\u2212\u2019\u00a0\u202f\u2009\uff0e\uff0d", "-'   .-")
_PATTERNS = {
    mark: re.compile(
        rf"(?P<sign>[+-]?)"
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?P<gap>[{other}' ])\d{{3}}(?:(?P=gap)\d{{3}})*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)? ?(?P<percent>%?)"
    )
    for mark, other in (".,", ",.")
}


def parse(cell: str, mark: Mark) -> float:
    """NaN unless the cell is a number or a truth value. Digits may be grouped; (1) is -1."""
    cell = cell.translate(_TYPOGRAPHY).strip()
    if cell.startswith("(") and cell.endswith(")"):
        cell = f"-{cell[1:-1]}"
    match = _PATTERNS[mark].fullmatch(cell)
    if match is None or not (match["whole"] or match["fraction"]):
        return _TRUTHS.get(cell.lower(), math.nan)
    whole = match["whole"].replace(match["gap"] or " ", "")
    value = float(f"{match['sign']}{whole}.{match['fraction'] or ''}{match['exponent'] or ''}")
    return value / 100 if match["percent"] else value


def possible_marks(cell: str) -> list[Mark]:
    """One mark for 1,5 or 1,234.5. Both for 1,234, which is ambiguous, and for 12."""
    marks: tuple[Mark, ...] = (".", ",")
    return [mark for mark in marks if not math.isnan(parse(cell, mark))]
