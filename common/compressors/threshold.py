"""Hard threshold: the entries whose magnitude reaches λ. An absolute compressor, Δ² = d·λ²."""

import numpy as np

from ef21.common import kernels
from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Residual, Setup
from ef21.common.compressors.blockwise import Blockwise
from ef21.common.payload import Payload


class Threshold(Blockwise):
    default_value_bits = 32
    """Quantization errs in proportion to the values, which an absolute bound does not allow."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        least = np.float32(setup.number("the least magnitude to send"))
        self._threshold = int(least.view(np.int32))

    def compress_block(self, block: Residual, offset: int) -> Payload:
        backend = kernels.backend_for(block.target)
        indices, numbers, _ = backend.select(block, len(block.target), self._threshold)
        return toolkit.sorted_sparse(indices, numbers, self.value_bits, offset)
