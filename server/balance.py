"""Fitting each worker's batch and bytes to its speed: timings go in, shares come out.

Every worker is timed at two points, its full work and the least that it may be given. What the
two have in common, such as latency, no share can shorten. So only their difference is traded, and
a loop or a compressor that ignores its share is left alone.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ef21.common.shares import FULL, Shares

FLOOR = Shares(batch=0.12, bytes=0.25)
"""Below these, a worker's part of the gradient is too noisy or too stale to keep the accuracy."""

MIN_SAMPLES = 8

_TOLERANCE = 1.25
"""Times or shares within this factor count as equal, so that noise changes nothing."""
_WORTHWHILE = 0.1
"""The least part of a worker's round that a cut must be able to save."""
_STANDARD_ERRORS = 2.5


class Sample(NamedTuple):
    """One worker's seconds in one round."""

    compute: float
    exchange: float
    """All the rest: the broadcast's way down, compression, and the update's way up."""


class Timing(NamedTuple):
    """A worker's round at full work, and the seconds that each share's floor takes off it."""

    seconds: float
    batch_saving: float
    bytes_saving: float

    @property
    def shortest(self) -> float:
        return self.seconds - self.batch_saving - self.bytes_saving


def measure(full: Sequence[Sample], lean: Sequence[Sample]) -> Timing:
    """Compare at least `MIN_SAMPLES` rounds at full work with as many at the floor."""
    # An evaluation or a checkpoint makes one round long. A median would drop that too, but also
    # the pauses by which a CPU quota is enforced.
    full, lean = (sorted(samples, key=sum)[:-1] for samples in (full, lean))
    seconds = statistics.fmean(map(sum, full))
    pairs = zip(zip(*full, strict=True), zip(*lean, strict=True), strict=True)
    return Timing(seconds, *(_saving(slow, fast, _WORTHWHILE * seconds) for slow, fast in pairs))


def fit(timings: Mapping[str, Timing], current: Mapping[str, Shares]) -> dict[str, Shares]:
    """Bring every worker to the typical one's pace, or as near as the floors let the slowest."""
    if not timings:
        return {}
    typical = statistics.median_low(timing.seconds for timing in timings.values())
    pace = max(typical, *(timing.shortest for timing in timings.values()))
    return {
        name: _steady(_cut(timing, pace), current.get(name, FULL))
        for name, timing in timings.items()
    }


def downlink_share(shares: Iterable[Shares]) -> float:
    """Everyone receives the same broadcast, so the slowest link sets its size."""
    return min((share.bytes for share in shares), default=1.0)


def _saving(full: Sequence[float], lean: Sequence[float], least: float) -> float:
    saving = statistics.fmean(full) - statistics.fmean(lean)
    error = math.sqrt(sum(statistics.variance(times) / len(times) for times in (full, lean)))
    return saving if saving > max(least, _STANDARD_ERRORS * error) else 0.0


def _cut(timing: Timing, pace: float) -> Shares:
    savings = (timing.batch_saving, timing.bytes_saving)
    if timing.seconds <= _TOLERANCE * pace or not any(savings):
        return FULL
    depth = min((timing.seconds - pace) / sum(savings), 1.0)
    pairs = zip(FLOOR, savings, strict=True)
    return Shares(*(1 - depth * (1 - floor) if saving else 1.0 for floor, saving in pairs))


def _steady(wanted: Shares, current: Shares) -> Shares:
    pairs = zip(wanted, current, strict=True)
    near = all(max(new, old) <= _TOLERANCE * min(new, old) for new, old in pairs)
    return current if near and wanted != FULL else Shares(*(round(share, 2) for share in wanted))
