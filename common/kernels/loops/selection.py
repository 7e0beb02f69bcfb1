"""Exact Top-K in one pass: gather entries above a threshold, and raise it when space runs out."""

import numpy as np

from ef21.common.kernels.loops.elementwise import advance
from ef21.common.kernels.loops.jit import (
    MASK_WIDTH,
    Floats,
    Indices,
    Scalar,
    exact,
    inlined,
    magnitude,
    reaching_mask,
    trailing_zeros,
)

TILE = 1024
"""Entries of the residual that exist at one time. A multiple of MASK_WIDTH."""

_TOP = 0x7FFFFFFF


def scratch(k: int, size: int) -> tuple[Floats, Indices, Floats]:
    """The tile, and room for candidates' indices and values."""
    room = min(3 * k, size) + 2 * MASK_WIDTH
    return np.empty(TILE, np.float32), np.empty(room, np.uint32), np.empty(room, np.float32)


@inlined
def _count_reaching(values: Floats, threshold: Scalar) -> Scalar:
    count = np.uint32(0)
    for j in range(len(values)):
        count = np.uint32(count + np.uint32(magnitude(values[j]) >= np.int32(threshold)))
    return np.int64(count)


@exact
def keep_largest(indices: Indices, values: Floats, count: int, k: int) -> Scalar:
    """Move the k largest of `count` >= k candidates to the front, in order, earlier ties first.

    Return the least magnitude kept.
    """
    values = values[:count]
    least, most = np.int32(_TOP), np.int32(0)
    for j in range(count):
        least, most = min(least, magnitude(values[j])), max(most, magnitude(values[j]))
    # Bisect. At least k candidates reach `low`, and `above` <= k of them exceed `high`.
    low, high, above = np.int64(least), np.int64(most), 0
    while low < high and above < k:
        middle = (low + high + 1) >> 1
        reaching = _count_reaching(values, middle)
        if reaching > k:
            low = middle
        else:
            high, above = middle - 1, reaching
    ties, kept, least = k - above, np.uint64(0), np.int32(_TOP)
    for j in range(count):
        size = magnitude(values[j])
        indices[kept], values[kept] = indices[j], values[j]
        tied = (size == high) & (ties > 0)
        ties -= tied
        kept += np.uint64((size > high) | tied)
    for j in range(k):
        least = min(least, magnitude(values[j]))
    return least


@exact
def scan(
    target: Floats,
    estimate: Floats,
    gradient: Floats,
    eta: float,
    offset: int,
    k: int,
    threshold: int,
    count: int,
    tile: Floats,
    indices: Indices,
    values: Floats,
) -> tuple[int, int]:
    """Add one piece's candidates to the `count` so far. Return the new threshold and count."""
    for start in range(0, len(target), TILE):
        length = min(TILE, len(target) - start)
        advance(tile[:length], target, estimate, gradient, eta, start)
        for lane in range(0, length, MASK_WIDTH):
            if count + MASK_WIDTH > len(values):
                # A later entry that only ties with the k-th would lose to it.
                threshold = min(keep_largest(indices, values, count, k) + 1, _TOP)
                count = k
            mask = reaching_mask(tile, lane, threshold)
            if length - lane < MASK_WIDTH:
                mask &= (np.uint64(1) << np.uint64(length - lane)) - np.uint64(1)
            while mask:
                place = np.uint64(lane + trailing_zeros(mask))
                indices[np.uint64(count)] = np.uint64(offset + start) + place
                values[np.uint64(count)] = tile[place]
                count += 1
                mask &= mask - np.uint64(1)
    return threshold, count
