"""Hard threshold: the entries whose magnitude reaches λ. An absolute compressor, Δ² = d·λ²."""

import numpy as np
from numpy.typing import NDArray

from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Setup
from ef21.common.compressors.blockwise import Blockwise
from ef21.common.payload import Payload


class Threshold(Blockwise):
    default_value_bits = 32
    """Quantization errs in proportion to the values, which an absolute bound does not allow."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.threshold = np.float32(setup.number("the least magnitude to send"))

    def compress_block(self, block: NDArray[np.float32], offset: int) -> Payload:
        indices = np.flatnonzero(np.abs(block) >= self.threshold).astype(np.uint32)
        return toolkit.sorted_sparse(indices, block[indices], self.value_bits, offset)
