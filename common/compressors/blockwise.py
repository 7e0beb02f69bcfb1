"""Compressors that read every entry, a block at a time so that scratch space stays small."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from ef21.common import kernels
from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Compressor, Residual
from ef21.common.kernels.backend import Span
from ef21.common.payload import Part, Payload

BLOCK = 1 << 20


class Blockwise(Compressor):
    def compress(self, residual: Residual) -> Payload:
        toolkit.update_momentum(residual)
        backend, size = kernels.backend_for(residual.target), len(residual.target)
        parts: list[Part] = []
        for start in range(0, size, BLOCK):
            (block,) = backend.read(residual, [Span(start, min(start + BLOCK, size))])
            toolkit.require_finite(block)
            parts += self.compress_block(block, start)
        return tuple(parts)

    @abstractmethod
    def compress_block(self, block: NDArray[np.float32], offset: int) -> Payload:
        """Compress finite entries, which the method may keep or overwrite."""
