"""Rounding to multiples of a fixed step: absolute compressors with Δ² = d·step²/4."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Residual, Setup
from ef21.common.compressors.blockwise import Blockwise, on_host
from ef21.common.compressors.randomized import Randomized
from ef21.common.packing import MAX_CODE
from ef21.common.payload import Dense, Payload, Sparse, Values

_SPARSE_BELOW = 0.2
"""With fewer nonzero entries than this, their indices cost less than coding the zeros."""


class Grid(Blockwise):
    """To the nearest multiple. The step alone sets the precision, whatever `value_bits` is."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.step = float(np.float32(self.parse_step(setup)))

    def parse_step(self, setup: Setup) -> float:
        return setup.number("the grid's step")

    def to_integers(self, multiples: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.rint(multiples)

    def compress_block(self, block: Residual, offset: int) -> Payload:
        integers = self.to_integers(on_host(block).astype(np.float64) / self.step)
        peak = np.abs(integers).max()
        if not peak:
            return ()
        if peak > MAX_CODE or peak * self.step > np.finfo(np.float32).max:
            with np.errstate(over="ignore"):
                return toolkit.dense_payload(integers * self.step, 32, offset)
        codes: NDArray[Any] = integers.astype(np.int16)
        if np.count_nonzero(codes) >= _SPARSE_BELOW * len(codes):
            return (Dense(offset, Values(codes, self.step)),)
        indices = np.flatnonzero(codes).astype(np.uint32)
        return (Sparse(offset, indices, Values(codes[indices], self.step)),)


class StochasticGrid(Grid, Randomized):
    """To one of the two nearest multiples, without bias."""

    def to_integers(self, multiples: NDArray[np.float64]) -> NDArray[np.float64]:
        below = np.floor(multiples)
        return below + (self.generator().random(len(multiples)) < multiples - below)


class ScaledInteger(Grid):
    """round(f·z) / f, for a factor f."""

    def parse_step(self, setup: Setup) -> float:
        return 1 / setup.number("the factor to scale by")
