"""Scaled sign: each entry's sign, times the mean magnitude."""

from ef21.common import kernels
from ef21.common.compressors.base import Residual, Setup
from ef21.common.compressors.blockwise import Blockwise
from ef21.common.compressors.toolkit import as_dense
from ef21.common.payload import Payload


class Sign(Blockwise):
    """Zero counts as positive, so that an entry takes one bit. α = ‖z‖₁² / (d·‖z‖²)."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        setup.refuse_argument()

    def compress_block(self, block: Residual, offset: int) -> Payload:
        return as_dense(kernels.backend_for(block.target).signs(block), offset)
