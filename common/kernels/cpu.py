"""The CPU backend: checks sizes, and hands tensors to the compiled loops as NumPy views."""

import math
from collections.abc import Callable, Sequence
from operator import methodcaller

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.kernels.backend import Backend, Matrix, Residual, Selection, Span, require_fit
from ef21.common.kernels.loops import elementwise, factors, quantizer, selection
from ef21.common.kernels.loops.jit import INFINITE, Floats
from ef21.common.payload import Dense, Factors, Part, Terms, Values

_NOTHING = np.empty(0, np.float32)
_LANES = 256

_view: Callable[[Tensor], Floats] = methodcaller("numpy", force=True)
"""It shares the memory of a tensor on the CPU, even of one that requires a gradient."""


def _vectors(target: Tensor, estimate: Tensor | None) -> tuple[Floats, Floats]:
    if estimate is None:
        return _view(target), _NOTHING
    first, second = _view(target), _view(estimate)
    require_fit(first.shape == second.shape)
    return first, second


def _operands(
    residual: Residual, spans: Sequence[Span]
) -> list[tuple[Floats, Floats, Floats, float]]:
    """The target, the estimate, the gradient and η for each span."""
    target, estimate = _vectors(residual.target, residual.estimate)
    operands = []
    for start, end, piece, skip in spans:
        own, gradient = target[start:end], _NOTHING
        if residual.gradient is not None:
            gradient = _view(residual.gradient[piece])[skip : skip + end - start].ravel()
        require_fit(len(own) == end - start and (gradient is _NOTHING or len(gradient) == len(own)))
        operands.append((own, estimate[start:end], gradient, float(residual.eta)))
    return operands


def _strided_rows(matrix: Tensor) -> tuple[Floats, int]:
    """The memory under a matrix whose rows are contiguous, and the distance between rows."""
    (rows, size), stride = matrix.shape, matrix.stride(0)
    return _view(matrix.as_strided(((rows - 1) * stride + size,), (1,))), stride


def _add_part(out: Floats, part: Part, weight: float) -> None:
    codes, scale = part.values.codes, float(part.values.scale)
    if isinstance(part, Factors):
        require_fit(part.rows * part.columns <= len(out))
        room = factors.scratch(part.rank, part.columns)
        factors.add_product(out, codes, part.rows, part.columns, scale, weight, room)
    elif isinstance(part, Dense):
        require_fit(len(codes) <= len(out))
        elementwise.add_dense(out, codes, scale, weight)
    else:
        require_fit(len(codes) == len(part.indices))
        require_fit(elementwise.add_sparse(out, part.indices, codes, scale, weight))


class Cpu(Backend):
    def add(self, vector: Tensor, terms: Terms) -> None:
        whole = _view(vector)
        for weight, payload in terms:
            for part in payload:
                _add_part(whole[part.offset :], part, float(weight))

    def descend(self, x: Tensor, direction: Tensor, rate: float, keep: float) -> None:
        elementwise.descend(*_vectors(x, direction), rate, keep)

    def adam(
        self, x: Tensor, estimate: Tensor, gradient: Tensor, second_moment: Tensor, *scalars: float
    ) -> None:
        require_fit(second_moment.shape == x.shape)
        elementwise.adam(*_vectors(x, estimate), *_vectors(gradient, second_moment), *scalars)

    def blend(self, target: Tensor, gradient: Tensor, eta: float) -> None:
        if target.ndim == 1:
            old, new = _vectors(target, gradient.contiguous())
            elementwise.blend_rows(old, 0, new, 0, 1, len(old), eta)
        elif target.numel():
            rows, size = target.shape
            gradient = gradient.expand(rows, size)
            require_fit(target.stride(1) == 1 or size == 1)
            gradient = gradient if gradient.stride(1) == 1 else gradient.contiguous()
            elementwise.blend_rows(
                *_strided_rows(target), *_strided_rows(gradient), rows, size, eta
            )

    def fade(self, vector: Tensor, share: float) -> None:
        elementwise.fade(_view(vector), share)

    def all_finite(self, pieces: Sequence[Tensor]) -> bool:
        peaks = [elementwise.peak_magnitude(_view(piece).ravel()) for piece in pieces]
        return bool(max(peaks) < INFINITE)

    def norms(self, pieces: Sequence[Tensor]) -> list[float]:
        return [math.sqrt(elementwise.sum_squares(_view(piece).ravel())) for piece in pieces]

    def squared_distance(self, target: Tensor, estimate: Tensor | None) -> float:
        lanes = np.zeros(_LANES)
        first, second = _vectors(target, estimate)
        elementwise.add_squares(lanes, first.ravel(), second.ravel())
        return float(lanes.cumsum()[-1])

    def read(self, residual: Residual, spans: Sequence[Span]) -> list[NDArray[np.float32]]:
        copies = []
        for operands in _operands(residual, spans):
            copies.append(np.empty(len(operands[0]), np.float32))
            elementwise.advance(copies[-1], *operands, 0)
        return copies

    def quantize(self, residual: Residual, bits: int) -> Values:
        (numbers,) = self.read(residual, residual.spans())
        codes = np.empty(len(numbers), np.int16)
        return Values(codes, quantizer.quantize(numbers, bits, codes))

    def signs(self, residual: Residual) -> Values:
        target, estimate = _vectors(residual.target, residual.estimate)
        codes = np.empty(len(target), np.int16)
        return Values(codes, float(np.float32(quantizer.take_signs(target, estimate, codes))))

    def select(self, residual: Residual, k: int, threshold: int) -> Selection:
        spans = residual.spans()
        tile, indices, values = selection.scratch(k, spans[-1].end)
        count = 0
        for span, operands in zip(spans, _operands(residual, spans), strict=True):
            threshold, count = selection.scan(
                *operands, span.start, k, threshold, count, tile, indices, values
            )
        cutoff = int(selection.keep_largest(indices, values, count, k)) if count >= k else 0
        count = min(count, k)
        return Selection(indices[:count].copy(), values[:count].copy(), cutoff)

    def multiply(self, residual: Residual, matrices: Sequence[Matrix]) -> None:
        spans = [matrix.span for matrix in matrices]
        for (_, left, right), operands in zip(matrices, _operands(residual, spans), strict=True):
            factors.multiply(*operands, left, right, factors.scratch(*right.shape))

    def multiply_transposed(self, residual: Residual, matrices: Sequence[Matrix]) -> None:
        target, estimate = _vectors(residual.target, residual.estimate)
        for (start, end, _, _), left, right in matrices:
            room = factors.scratch(*right.shape)
            factors.multiply_transposed(target[start:end], estimate[start:end], left, right, room)
