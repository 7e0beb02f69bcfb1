"""Every entry: unchanged at 32 bits, and quantized with fewer."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common import kernels
from ef21.common.compressors import batch
from ef21.common.compressors.base import Residual, RowCosts, Setup
from ef21.common.compressors.blockwise import BLOCK, Blockwise, on_host
from ef21.common.compressors.toolkit import as_dense
from ef21.common.payload import Payload, Values


class AllEntries(Blockwise):
    default_value_bits = 32

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.refuse_argument()

    def compress_block(self, block: Residual, offset: int) -> Payload:
        if self.value_bits == 32:
            return as_dense(Values(on_host(block)), offset)
        return as_dense(kernels.backend_for(block.target).quantize(block, self.value_bits), offset)

    def send_rows(
        self, residual: Residual, weights: NDArray[np.float32], total: Tensor
    ) -> RowCosts | None:
        if self.layout.size > BLOCK:
            return None
        return batch.send_rows(residual, None, self.value_bits, weights, total)
