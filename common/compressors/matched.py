"""The downlink's answer to sparse and quantized updates: as much as fits in about their bytes."""

import bisect
import math

import numpy as np
from numpy.typing import NDArray

from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Compressor, Residual, Setup
from ef21.common.compressors.dense import AllEntries
from ef21.common.compressors.topk import TopK
from ef21.common.packing import PART_BYTES
from ef21.common.payload import Payload

_SPARSE_VALUE_BITS = 4
_ENTRY_BITS = 4.5
"""What one of K entries among d takes once coded, beyond the log₂(d/K) bits of its gap."""
_BRAKING_WEIGHT = 3
"""How much more an entry counts if it takes ĝ back toward zero.

An entry of ĝ that is too large moves x too far in every round until it is corrected, while one
that is too small only delays. Plain Top-K, which treats both alike, makes sparse runs oscillate.
"""
_CANDIDATES = 10
"""Only this many times K of the largest entries are weighed, so that one pass over d suffices."""


class Matched(Compressor):
    """K coarse entries or, where there is room for every entry, the finest values that fit.

    Its size follows the updates' own, so the master need not know what made them.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.update_bytes = 0.0
        """The mean `packed_size` of the updates that the next message answers."""
        self._ratio = setup.number("how many times an update's bytes to send")
        self._top_k = TopK(Setup(setup.layout, "1"))

    def compress(self, residual: Residual) -> Payload:
        size = self.layout.size
        room = 8 * (self.share * self._ratio * self.update_bytes - PART_BYTES)
        for bits in (32, 16, 8, 4):
            if bits * size <= room:
                return AllEntries(Setup(self.layout, value_bits=bits)).compress(residual)
        counts = range(1, size + 1)
        k = bisect.bisect(counts, room, key=lambda k: k * (_ENTRY_BITS + math.log2(size / k)))
        return self._most_urgent(residual, max(k, 1))

    def _most_urgent(self, residual: Residual, k: int) -> Payload:
        if residual.estimate is None:
            return toolkit.sorted_sparse(*self._top_k.select(residual, k), _SPARSE_VALUE_BITS)
        indices, values = self._top_k.select(residual, min(_CANDIDATES * k, self.layout.size))
        if len(indices) > k:
            held = residual.estimate.numpy(force=True)[indices]
            braking = np.sign(values) == -np.sign(held)
            kept = _largest(np.where(braking, _BRAKING_WEIGHT * values, values), k)
            indices, values = indices[kept], values[kept]
        return toolkit.sorted_sparse(indices, values, _SPARSE_VALUE_BITS)


def _largest(numbers: NDArray[np.float32], k: int) -> NDArray[np.bool_]:
    """Ties go to the lower index: `argpartition` would break them by the kind of processor."""
    magnitudes = np.abs(numbers)
    cutoff = np.partition(magnitudes, -k)[-k]
    kept: NDArray[np.bool_] = magnitudes > cutoff
    kept[np.flatnonzero(magnitudes == cutoff)[: k - np.count_nonzero(kept)]] = True
    return kept
