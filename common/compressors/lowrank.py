"""Low rank: one warm-started power step on each tensor, with both factors quantized."""

import math
import re
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Compressor, Residual, Setup
from ef21.common.compressors.blockwise import BLOCK
from ef21.common.compressors.budget import shared_out
from ef21.common.errors import InputError
from ef21.common.kernels import threads
from ef21.common.kernels.backend import Backend, Matrix, Span
from ef21.common.kernels.loops import factors
from ef21.common.kernels.loops.jit import Floats
from ef21.common.layout import Slot
from ef21.common.payload import MAX_RANK, Factors, Part, Payload, Values

_SEED_STRIDE = 0x2545F491


def matrix_shape(slot: Slot) -> tuple[int, int]:
    """The first dimension longer than 1, and all the others as one."""
    rows = next((length for length in slot.shape if length > 1), 1)
    return rows, slot.size // rows


def useful_rank(slot: Slot) -> int:
    """The highest rank whose factors hold at most half as many values as the tensor."""
    return min(slot.size // (2 * sum(matrix_shape(slot))), MAX_RANK)


def _square(factor: Floats) -> factors.Square:
    return np.empty((len(factor), len(factor)))


def _orthonormalize(factor: Floats) -> None:
    if not factors.orthonormalize(factor, _square(factor)):
        toolkit.diverged()


def _aim_left(matrix: Matrix) -> None:
    """Faint rows, as most of a large table's are, hardly turn the right factor, so go unread."""
    _orthonormalize(matrix.left)
    factors.drop_faint(matrix.left, np.empty(matrix.left.shape[1], np.float32))


def _finite(step: float) -> float:
    return toolkit.diverged() if math.isnan(step) else step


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
                span = Span(slot.offset, slot.end, index)
                self._matrices.append(Matrix(span, left, right, coarse=self.value_bits == 4))
            else:
                self._dense += [
                    Span(start, min(start + BLOCK, slot.end), index, start - slot.offset)
                    for start in range(slot.offset, slot.end, BLOCK)
                ]
        self._cut: list[Matrix] = []
        self._cut_for: tuple[list[int], float] | None = None
        self._noise_seed = int(np.random.default_rng(setup.seed % (1 << 63)).integers(1 << 32))

    def compress(self, residual: Residual) -> Payload:
        backend = kernels.backend_for(residual.target)
        parts: list[Part] = []
        for span, numbers in zip(self._dense, backend.read(residual, self._dense), strict=True):
            parts += toolkit.dense_payload(numbers, self.value_bits, span.start)
        if self._matrices:
            parts += self._factorize(residual, backend)
        residual.gradient = None
        return tuple(parts)

    def _factorize(self, residual: Residual, backend: Backend) -> list[Part]:
        matrices, each = self._in_use(), partial(threads.each, work=self.layout.size)
        for matrix in matrices:
            self._noise_seed = (self._noise_seed + _SEED_STRIDE) % (1 << 32)
            factors.refresh(matrix.right, self._noise_seed)
        backend.multiply(residual, matrices)
        residual.gradient = None
        for _ in range(self._power_steps - 1):
            each(_aim_left, matrices)
            backend.multiply_transposed(residual, matrices)
            each(_orthonormalize, [matrix.right for matrix in matrices])
            backend.multiply(residual, matrices)
        lefts = each(self._quantize_left, matrices)
        backend.multiply_transposed(residual, matrices)
        payloads = each(self._quantize_right, list(zip(matrices, lefts, strict=True)))
        return [part for payload in payloads for part in payload]

    def _ranks(self) -> list[int]:
        """How many of each matrix's directions to send, before `share` applies."""
        return [len(matrix.left) for matrix in self._matrices]

    def _in_use(self) -> list[Matrix]:
        if (wanted := (self._ranks(), self.share)) != self._cut_for:
            ranks = (shared_out(rank, self.share) for rank in wanted[0])
            pairs = zip(self._matrices, ranks, strict=True)
            self._cut = [m._replace(left=m.left[:rank], right=m.right[:rank]) for m, rank in pairs]
            self._cut_for = wanted
        return self._cut

    def _quantize_left(self, matrix: Matrix) -> Values:
        """The left factor's step, and its codes with room for the right one's."""
        _, left, right, _ = matrix
        codes = np.empty(left.size + right.size, np.float32 if self.value_bits == 32 else np.int16)
        return Values(
            codes, _finite(factors.quantize_left(left, _square(left), self.value_bits, codes))
        )

    def _quantize_right(self, pair: tuple[Matrix, Values]) -> Payload:
        (span, left, right, _), begun = pair
        step = _finite(
            factors.quantize_right(left, right, _square(left), self.value_bits, begun.codes)
        )
        values = Values(begun.codes, float(np.float32(begun.scale * step)))
        return (Factors(span.start, left.shape[1], right.shape[1], values),) if values.scale else ()

    def state(self) -> dict[str, Tensor]:
        starts = {f"start.{m.span.piece}": torch.from_numpy(m.right.copy()) for m in self._matrices}
        return {"noise_seed": torch.tensor([self._noise_seed], device="cpu"), **starts}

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
