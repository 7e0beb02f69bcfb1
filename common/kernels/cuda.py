"""The CUDA backend: the portable one, with each pass over the model fused into a Triton kernel."""

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.kernels import triton_kernels
from ef21.common.kernels.backend import Matrix, Residual, Span, require_fit
from ef21.common.kernels.portable import Portable, complement, gradient_of, round_scalar
from ef21.common.payload import Factors, Sparse

BLOCK = 2048
TILE_HEIGHT, TILE_WIDTH = 32, 128
SIDE = 32
LEAST_ROOM = 1 << 20
"""Room for candidates beyond 3·K, so that a poor threshold is mended in a few passes."""

_MOST_STRETCHES = 32


def _pieces(size: int, length: int) -> int:
    return -(-size // length)


def _operands(residual: Residual, span: Span) -> tuple[Any, ...]:
    """What the kernels that read a residual take first."""
    start, end, _, _ = span
    estimate, gradient = residual.estimate, gradient_of(residual, span)
    return (
        residual.target.narrow(0, start, end - start),
        None if estimate is None else estimate.narrow(0, start, end - start),
        None if gradient is None else gradient.contiguous(),
        complement(residual.eta),
        round_scalar(residual.eta),
    )


class Cuda(Portable):
    options: ClassVar = {"enable_fp_fusion": False, "num_stages": 1}

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        if all(grid):
            with torch.cuda.device_of(arguments[0]):
                kernel[grid](*arguments, **self.options)

    def _sweep(self, kernel: Any, size: int, *arguments: Any) -> None:
        self.launch(kernel, (_pieces(size, BLOCK),), *arguments, BLOCK)

    def add_dense(self, out: Tensor, codes: Tensor, scale: float, weight: float) -> None:
        count = len(codes)
        self._sweep(triton_kernels.add_values, count, out, None, codes, count, scale, weight)

    def add_sparse(
        self, out: Tensor, part: Sparse, codes: Tensor, scale: float, weight: float
    ) -> None:
        indices, count = self.upload(part.indices, out.device), len(codes)
        self._sweep(triton_kernels.add_values, count, out, indices, codes, count, scale, weight)

    def add_factors(
        self, out: Tensor, part: Factors, codes: Tensor, scale: float, weight: float
    ) -> None:
        grid = (_pieces(part.rows, TILE_HEIGHT) * _pieces(part.columns, TILE_WIDTH),)
        right, shape = codes[part.rank * part.rows :], (part.rank, part.rows, part.columns)
        arguments = out, codes, right, *shape, scale, weight, TILE_HEIGHT, TILE_WIDTH
        self.launch(triton_kernels.add_product, grid, *arguments)

    def descend(self, x: Tensor, direction: Tensor, rate: float, keep: float) -> None:
        require_fit(x.shape == direction.shape)
        scalars, size = (round_scalar(rate), round_scalar(keep)), x.numel()
        self._sweep(triton_kernels.descend, size, x, direction, size, *scalars)

    def adam(self, x: Tensor, estimate: Tensor, second_moment: Tensor, *scalars: float) -> None:
        require_fit(x.shape == estimate.shape == second_moment.shape)
        rounded, size = (*map(round_scalar, scalars), complement(scalars[2])), x.numel()
        self._sweep(triton_kernels.adam, size, x, estimate, second_moment, size, *rounded)

    def blend(self, target: Tensor, gradient: Tensor, eta: float) -> None:
        if target.ndim > 1:
            super().blend(target, gradient, eta)
            return
        size = len(target)
        operands = _operands(Residual(target, None, [gradient], eta), Span(0, size))
        self._sweep(triton_kernels.subtract, size, *operands, None, size)

    def evaluate(self, residual: Residual, span: Span) -> Tensor:
        out = residual.target.new_empty(size := span.end - span.start)
        self._sweep(triton_kernels.subtract, size, *_operands(residual, span), out, size)
        return out

    def select(
        self, residual: Residual, k: int, threshold: int
    ) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
        room = min(3 * k + LEAST_ROOM, len(residual.target))
        keys = residual.target.new_empty(room, dtype=torch.int64)
        least_key = threshold << 32
        while (count := self._gather(residual, least_key, keys)) > room:
            # The k-th largest of those that found room is a bound that all the winners reach.
            least_key = int(keys.topk(k, sorted=False).values.min())
            residual = Residual(residual.target, residual.estimate)
        return self.fetch_largest(residual, keys[:count], k)

    def _gather(self, residual: Residual, least_key: int, keys: Tensor) -> int:
        counter = keys.new_zeros(1)
        for span in residual.spans():
            size = span.end - span.start
            rest = size, span.start, least_key, keys, len(keys), counter
            self._sweep(triton_kernels.gather, size, *_operands(residual, span), *rest)
        return int(counter)

    def left_of(self, residual: Residual, matrix: Matrix, right: Tensor) -> Tensor:
        rows, columns = matrix.left.shape[1], matrix.right.shape[1]
        return self._project(residual, matrix.span, right, rows, (columns, 1))

    def right_of(self, residual: Residual, matrix: Matrix, left: Tensor) -> Tensor:
        columns = matrix.right.shape[1]
        return self._project(residual, matrix.span, left, columns, (1, columns))

    def _project(
        self, residual: Residual, span: Span, factor: Tensor, kept: int, strides: tuple[int, int]
    ) -> Tensor:
        rank, summed = factor.shape
        # tl.dot takes sides that are powers of two, from 16 up.
        ranks = max(1 << (rank - 1).bit_length(), 16)
        stretch = SIDE * max(_pieces(summed, SIDE * _MOST_STRETCHES), ranks // 2)
        partials = factor.new_empty((_pieces(summed, stretch), rank, kept))
        shape = rank, kept, summed, *strides, stretch, ranks, SIDE
        grid = _pieces(kept, SIDE), len(partials)
        operands = _operands(residual, span)
        self.launch(triton_kernels.project, grid, *operands, factor, partials, *shape)
        return partials.sum(0)
