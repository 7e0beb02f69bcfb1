"""Compressors that read every entry, a block at a time so that scratch space stays small."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from ef21.common import kernels
from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Compressor, Residual
from ef21.common.payload import Part, Payload

BLOCK = 1 << 20


class Blockwise(Compressor):
    def compress(self, residual: Residual) -> Payload:
        toolkit.update_momentum(residual)
        parts: list[Part] = []
        for start in range(0, len(residual.target), BLOCK):
            parts += self.compress_block(residual.narrowed(start, start + BLOCK), start)
        return tuple(parts)

    @abstractmethod
    def compress_block(self, block: Residual, offset: int) -> Payload:
        """Compress a block that is still on its device, and may not be finite."""


def on_host(block: Residual) -> NDArray[np.float32]:
    """A copy of its entries, all finite."""
    (numbers,) = kernels.backend_for(block.target).read(block, block.spans())
    toolkit.require_finite(numbers)
    return numbers
