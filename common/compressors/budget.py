"""How many entries a sparsifier sends."""

import math
import re
from fractions import Fraction

from ef21.common.errors import InputError


def parse_count(argument: str, size: int) -> int:
    """K from a count or a percentage of `size`, rounded down, and at least 1."""
    if re.fullmatch(r"[0-9]{1,18}", argument) and int(argument):
        return max(min(int(argument), size), 1)
    if re.fullmatch(r"([0-9]{0,18}\.)?[0-9]{1,18}([eE]-?[0-9]{1,2})?%", argument):
        percent = Fraction(argument[:-1])
        if 0 < percent <= 100:
            return max(math.floor(percent * size / 100), 1)
    raise InputError(
        "the colon must be followed by a count of at least 1, as in 10, "
        "or by a share of at most 100%, as in 1%"
    )


def shared_out(budget: int, share: float) -> int:
    """What `Compressor.share` leaves of a count or a rank."""
    return min(max(round(budget * share), 1), budget)
