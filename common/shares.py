"""How much of its usual work `balance` asks of a worker, and of the downlink."""

import re
import statistics
from typing import NamedTuple

_MOST_UPLINKS_ANSWERED = 4


class Shares(NamedTuple):
    """Fractions in (0, 1], of its batch and of its compressor's bytes."""

    batch: float = 1.0
    bytes: float = 1.0


FULL = Shares()


def uplinks_answered(workers: int) -> int:
    """How many workers' entries the Top-K of `shrinkable_downlink` has room for."""
    return min(workers, _MOST_UPLINKS_ANSWERED)


def shrinkable_downlink(uplinks: list[str], workers: int) -> str:
    """A compressor to stand in for `exact`, whose size no share can change.

    Top-K is answered in kind, with room for several workers' entries. At equal bytes, low rank
    needs about twice the rounds to follow such sparse changes.
    """
    for unit, most in (("%", 100), ("", 1 << 32)):
        counts = [re.fullmatch(rf"topk:([0-9]*\.?[0-9]+){unit}", uplink) for uplink in uplinks]
        if all(counts):
            mean = statistics.fmean(float(count[1]) for count in counts if count)
            total = min(mean * uplinks_answered(workers), most)
            return f"topk:{max(total, 1e-6):.3g}%" if unit else f"topk:{max(round(total), 1)}"
    return "auto"
