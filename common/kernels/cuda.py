"""The CUDA backend: the portable one, with each pass over the model fused into a Triton kernel."""

from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ef21.common.kernels import triton_kernels
from ef21.common.kernels import triton_selection as selection
from ef21.common.kernels.backend import Matrix, Residual, Selection, Span, require_fit
from ef21.common.kernels.portable import Portable, complement, gradient_of, round_scalar
from ef21.common.payload import Factors, Sparse

BLOCK = 2048
MARK_BLOCK = 4096
"""Its marks fill one word for each of a program's threads."""
TILE_HEIGHT, TILE_WIDTH = 32, 128
SIDE = 32
LEAST_ROOM = 1 << 20
"""Room for candidates on top of 3·K. Past it, a poor threshold costs a second, slower pass."""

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

    def adam(
        self, x: Tensor, estimate: Tensor, gradient: Tensor, second_moment: Tensor, *scalars: float
    ) -> None:
        require_fit(x.shape == estimate.shape == gradient.shape == second_moment.shape)
        rounded, size = (*map(round_scalar, scalars), complement(scalars[2])), x.numel()
        self._sweep(triton_kernels.adam, size, x, estimate, gradient, second_moment, size, *rounded)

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

    def select(self, residual: Residual, k: int, threshold: int) -> Selection:
        target = residual.target
        room = min(3 * k + LEAST_ROOM, len(target))
        indices, values, total = self._gather(residual, threshold, room)
        histograms = indices.new_zeros((selection.DIGITS, selection.BINS))
        search = values, total, room, histograms, k
        for known in range(selection.DIGITS):
            self._sweep(selection.count_digits, room, *search, known)
        tallies = total.new_empty(_pieces(room, BLOCK))
        self._sweep(selection.tally, room, *search, tallies)
        winners, outcome = indices.new_empty((2, k)), total.new_empty(2)
        self._sweep(selection.emit, room, *search, tallies.cumsum(0), indices, winners, outcome)
        count, cutoff = outcome.tolist()
        if count > room:
            # The k-th largest of those that found room is a bound that all the winners reach.
            return super().select(Residual(target, residual.estimate), k, cutoff)
        places, bits = self.download(winners[:, :count].unbind())
        return Selection(places.view(np.uint32), bits.view(np.float32), cutoff)

    def _gather(self, residual: Residual, threshold: int, room: int) -> tuple[Tensor, ...]:
        """The first `room` entries that reach the threshold, and how many reach it in all."""
        target, spans = residual.target, residual.spans()
        firsts = [0, *accumulate(_pieces(end - start, MARK_BLOCK) for start, end, _, _ in spans)]
        marks = target.new_empty(firsts[-1] * MARK_BLOCK // selection.WORD, dtype=torch.int32)
        counts, origins = (target.new_empty(firsts[-1], dtype=torch.int64) for _ in range(2))
        for span, (first, last) in zip(spans, pairwise(firsts), strict=True):
            place = span.end - span.start, span.start, threshold, first
            arguments = *_operands(residual, span), *place, marks, counts, origins, MARK_BLOCK
            self.launch(selection.mark, (last - first,), *arguments)
        ends = counts.cumsum(0)
        indices, values = marks.new_empty(room), target.new_empty(room)
        arguments = marks, ends, origins, indices, values, room, MARK_BLOCK
        self.launch(selection.collect, (len(ends),), target, residual.estimate, *arguments)
        return indices, values, ends[-1:]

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
