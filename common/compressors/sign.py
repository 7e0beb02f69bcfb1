"""Scaled sign: each entry's sign, times the mean magnitude."""

import numpy as np
from numpy.typing import NDArray

from ef21.common.compressors.base import Setup
from ef21.common.compressors.blockwise import Blockwise
from ef21.common.payload import Dense, Payload, Values


class Sign(Blockwise):
    """Zero counts as positive, so that an entry takes one bit. α = ‖z‖₁² / (d·‖z‖²)."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.refuse_argument()

    def compress_block(self, block: NDArray[np.float32], offset: int) -> Payload:
        signs = 1 - 2 * (block < 0).astype(np.int16)
        scale = float(np.float32(np.abs(block, out=block).mean(dtype=np.float64)))
        return (Dense(offset, Values(signs, scale)),) if scale else ()
