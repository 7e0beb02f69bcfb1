"""Low rank: one warm-started power step on each tensor, with both factors quantized."""

import re
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ef21.common import kernels
from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Compressor, Residual, Setup
from ef21.common.compressors.blockwise import BLOCK
from ef21.common.compressors.budget import shared_out
from ef21.common.errors import InputError
from ef21.common.kernels.backend import Matrix, Span
from ef21.common.kernels.loops import factors
from ef21.common.layout import Slot
from ef21.common.payload import MAX_RANK, Factors, Part, Payload, Values

_SEED_STRIDE = 0x2545F491
_SPARE_BITS = 16
"""A receiver refuses factors whose product could overflow, judging by their largest codes."""


def matrix_shape(slot: Slot) -> tuple[int, int]:
    """The first dimension longer than 1, and all the others as one."""
    rows = next((length for length in slot.shape if length > 1), 1)
    return rows, slot.size // rows


def useful_rank(slot: Slot) -> int:
    """The highest rank whose factors hold at most half as many values as the tensor."""
    return min(slot.size // (2 * sum(matrix_shape(slot))), MAX_RANK)


def _orthonormalize(each: Iterable[NDArray[np.float32]]) -> None:
    if not all(map(factors.orthonormalize, each)):
        toolkit.diverged()


class Factorizer(Compressor):
    """Sends the slots in `ranks`, by index: as factors, or dense where the rank is 0.

    For a matrix M and last round's right factor R: L = quantize(orthonormalize(M·R)), then
    R = quantize(argmin ‖M − L·Rᵀ‖). Fitting R to the L that is really sent keeps it contractive.
    """

    default_value_bits = 4

    def __init__(self, setup: Setup, ranks: dict[int, int], power_steps: int = 1) -> None:
        super().__init__(setup)
        self._power_steps = power_steps
        self._matrices: list[Matrix] = []
        self._dense: list[Span] = []
        for index, rank in ranks.items():
            slot = setup.layout.slots[index]
            if rank:
                left, right = (np.zeros((rank, side), np.float32) for side in matrix_shape(slot))
                self._matrices.append(Matrix(Span(slot.offset, slot.end, index), left, right))
            else:
                self._dense += [
                    Span(start, min(start + BLOCK, slot.end), index, start - slot.offset)
                    for start in range(slot.offset, slot.end, BLOCK)
                ]
        self._gram = np.empty((max(ranks.values(), default=0),) * 2)
        self._noise_seed = int(np.random.default_rng(setup.seed % (1 << 63)).integers(1 << 32))

    def compress(self, residual: Residual) -> Payload:
        backend = kernels.backend_for(residual.target)
        matrices = self._in_use()
        parts: list[Part] = []
        for span, numbers in zip(self._dense, backend.read(residual, self._dense), strict=True):
            parts += toolkit.dense_payload(numbers, self.value_bits, span.start)
        for matrix in matrices:
            self._noise_seed = (self._noise_seed + _SEED_STRIDE) % (1 << 32)
            factors.refresh(matrix.right, self._noise_seed)
        backend.multiply(residual, matrices)
        residual.gradient = None
        for _ in range(self._power_steps - 1):
            _orthonormalize(matrix.left for matrix in matrices)
            backend.multiply_transposed(residual, matrices)
            _orthonormalize(matrix.right for matrix in matrices)
            backend.multiply(residual, matrices)
        _orthonormalize(matrix.left for matrix in matrices)
        lefts = [self._settle_left(matrix.left) for matrix in matrices]
        backend.multiply_transposed(residual, matrices)
        for matrix, left in zip(matrices, lefts, strict=True):
            parts += self._settle_right(matrix, left)
        return tuple(parts)

    def _ranks(self) -> list[int]:
        """How many of each matrix's directions to send, before `share` applies."""
        return [len(matrix.left) for matrix in self._matrices]

    def _in_use(self) -> list[Matrix]:
        ranks = (shared_out(rank, self.share) for rank in self._ranks())
        pairs = zip(self._matrices, ranks, strict=True)
        return [Matrix(span, left[:rank], right[:rank]) for (span, left, right), rank in pairs]

    def _settle_left(self, left: NDArray[np.float32]) -> Values:
        """Leave in `left` the numbers that the receiver will see."""
        values = toolkit.quantize(left, self.value_bits)
        np.multiply(values.codes, np.float32(values.scale), out=left.reshape(-1))
        return values

    def _settle_right(self, matrix: Matrix, left: Values) -> Payload:
        factors.fit(matrix.left, matrix.right, self._gram)
        toolkit.require_finite(matrix.right.reshape(-1), spare_bits=_SPARE_BITS)
        right = toolkit.quantize(matrix.right, self.value_bits)
        scale = float(np.float32(left.scale * right.scale))
        if not scale or (self.value_bits == 32 and not right.codes.any()):
            return ()
        values = Values(np.concatenate((left.codes, right.codes)), scale)
        return (Factors(matrix.span.start, matrix.left.shape[1], matrix.right.shape[1], values),)

    def state(self) -> dict[str, Tensor]:
        starts = {f"start.{m.span.piece}": torch.from_numpy(m.right.copy()) for m in self._matrices}
        return {"noise_seed": torch.tensor([self._noise_seed]), **starts}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self._noise_seed = int(state["noise_seed"])
        for matrix in self._matrices:
            matrix.right[:] = state[f"start.{matrix.span.piece}"].numpy(force=True)


class LowRank(Factorizer):
    """The same rank for every matrix. A tensor too small to gain from it goes dense."""

    def __init__(self, setup: Setup) -> None:
        rank = int(setup.argument) if re.fullmatch(r"[0-9]{1,3}", setup.argument) else 0
        if not 1 <= rank <= MAX_RANK:
            raise InputError(f"the colon must be followed by a rank from 1 to {MAX_RANK}")
        slots = enumerate(setup.layout.slots)
        super().__init__(setup, {i: rank if rank <= useful_rank(slot) else 0 for i, slot in slots})
