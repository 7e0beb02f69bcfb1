"""The CPU backend: checks sizes, and hands tensors to the compiled loops as NumPy views."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.kernels import sweep, threads
from ef21.common.kernels.backend import (
    Adaptive,
    Advance,
    Backend,
    Matrix,
    Move,
    Residual,
    Selection,
    Span,
    needs_before,
    require_fit,
)
from ef21.common.kernels.loops import elementwise, products, quantizer, selection
from ef21.common.kernels.loops.jit import INFINITE, Floats, Indices
from ef21.common.kernels.loops.registers import HAS_FAST_HALVES, WIDTH
from ef21.common.kernels.threads import Result
from ef21.common.payload import Terms, Values

_NOTHING = np.empty(0, np.float32)
_LANES = 256
_LEAST_HALVED_RANK = 16
"""Below it, rounding to bfloat16 takes longer than it saves."""
_LEAST_ROWS = 96
"""Of a thread's task, which begins by copying the right factor."""
_BATCH_SHARE = 4
"""Messages are added in one pass until they hold a value for each so many entries."""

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


def _cut(vector: Floats) -> list[Floats]:
    """Stretches for threads to share. They are the same however many threads there are."""
    length = threads.LEAST_WORK
    return [vector[start : start + length] for start in range(0, len(vector) or 1, length)]


def _over(loop: Callable[[Floats], Result], pieces: Sequence[Tensor]) -> Iterable[Sequence[Result]]:
    """The loop's result for each stretch of each piece."""
    views = [_view(piece).ravel() for piece in pieces]
    if (work := sum(map(len, views))) <= threads.LEAST_WORK:
        return zip(map(loop, views))
    cuts = list(map(_cut, views))
    results = iter(threads.each(loop, list(chain.from_iterable(cuts)), work))
    return [list(islice(results, len(cut))) for cut in cuts]


def _move(move: Move, x: Floats, estimate: Floats, before: Floats, second_moment: Floats) -> None:
    if isinstance(move, Adaptive):
        require_fit(len(second_moment) == len(x))
        if move.mix:
            elementwise.descend(before, estimate, move.mix[1], move.mix[0])
        elementwise.adam(x, estimate, before if move.mix else estimate, second_moment, *move[1:-1])
    elif move.back is None:
        elementwise.descend(x, estimate, move.rate, move.keep)
    else:
        elementwise.descend(x, before, move.back, move.keep)
        elementwise.descend(x, estimate, move.rate, 1.0)


def _used_rows(matrix: Matrix) -> Indices:
    used = np.empty(matrix.left.shape[1], np.uint32)
    return used[: products.list_used(matrix.left, used)]


def _halved(matrix: Matrix) -> bool:
    return matrix.coarse and HAS_FAST_HALVES and len(matrix.left) >= _LEAST_HALVED_RANK


def _entries(matrices: Sequence[Matrix]) -> int:
    return sum([matrix.span.end - matrix.span.start for matrix in matrices])


def _run(product: Callable[..., None], tasks: list[Any], matrices: Sequence[Matrix]) -> None:
    room = products.room_for(max([len(matrix.left) for matrix in matrices], default=0))
    threads.each(lambda task: product(*task, np.empty(room, np.float32)), tasks, _entries(matrices))


class Cpu(Backend):
    def advance(
        self, x: Tensor, estimate: Tensor, second_moment: Tensor | None, advance: Advance
    ) -> None:
        """In one pass, with no copy of the estimate beyond a tile's."""
        weights, slopes = _vectors(x, estimate)
        moments, moves, size = _vectors(x, second_moment)[1], advance.moves, len(weights)
        starts, ends = [move.at.start for move in moves], [move.at.stop for move in moves]
        copies = any(map(needs_before, moves))

        def work_on(tile: sweep.Tile) -> None:
            start, end, own = tile.at.start, tile.at.stop, slopes[tile.at]
            before = own.copy() if copies else own
            if advance.from_zero:
                own.fill(0)
            tile.add_to(slopes)
            for move in moves[bisect_right(ends, start) : bisect_left(starts, end)]:
                at = slice(max(move.at.start, start), min(move.at.stop, end))
                earlier = before[at.start - start : at.stop - start]
                _move(move, weights[at], slopes[at], earlier, moments[at])
            if advance.fade:
                elementwise.fade(own, advance.fade)

        parts = [(weight, part) for weight, payload in advance.terms for part in payload]
        threads.each(work_on, sweep.tiles(parts, size), size)

    def add(self, vector: Tensor, terms: Terms) -> None:
        whole = _view(vector)
        if (size := len(whole)) <= sweep.TILE:
            for weight, payload in terms:
                for part in payload:
                    sweep.add_part(whole, part, float(weight))
            return
        for parts in sweep.batches(terms, size // _BATCH_SHARE):
            tiles = [tile for tile in sweep.tiles(parts, size) if tile.parts]
            threads.each(methodcaller("add_to", whole), tiles, size)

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
        whole = _view(vector)
        threads.each(lambda stretch: elementwise.fade(stretch, share), _cut(whole), len(whole))

    def all_finite(self, pieces: Sequence[Tensor]) -> bool:
        return bool(max(map(max, _over(elementwise.peak_magnitude, pieces))) < INFINITE)

    def norms(self, pieces: Sequence[Tensor]) -> list[float]:
        return [math.sqrt(sum(squares)) for squares in _over(elementwise.sum_squares, pieces)]

    def squared_distance(self, target: Tensor, estimate: Tensor | None) -> float:
        lanes = np.zeros(_LANES)
        first, second = _vectors(target, estimate)
        elementwise.add_squares(lanes, first.ravel(), second.ravel())
        return float(lanes.cumsum()[-1])

    def read(self, residual: Residual, spans: Sequence[Span]) -> list[NDArray[np.float32]]:
        copies = []
        for operands in _operands(residual, spans):
            copies.append(np.empty(len(operands[0]), np.float32))
            elementwise.evaluate(copies[-1], *operands)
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
        spans, tasks = [matrix.span for matrix in matrices], []
        for matrix, operands in zip(matrices, _operands(residual, spans), strict=True):
            _, left, right, _ = matrix
            rows, columns = left.shape[1], right.shape[1]
            height = max(threads.LEAST_WORK // columns, _LEAST_ROWS)
            for top in range(0, rows, height):
                bottom = min(top + height, rows)
                tasks.append((*operands, left, right, _halved(matrix), top, bottom))
        _run(products.multiply, tasks, matrices)

    def multiply_transposed(self, residual: Residual, matrices: Sequence[Matrix]) -> None:
        target, estimate = _vectors(residual.target, residual.estimate)
        work, tasks = _entries(matrices), []
        count = threads.count_for(work)
        for matrix, used in zip(matrices, threads.each(_used_rows, matrices, work), strict=True):
            (start, end, _, _), left, right, _ = matrix
            operands, columns = (target[start:end], estimate[start:end]), right.shape[1]
            # No task should be more than one thread's share of the work.
            pieces = -(-len(used) * columns * count // work) or 1
            width = -(-columns // (pieces * WIDTH)) * WIDTH
            for first in range(0, columns, width):
                last = min(first + width, columns)
                tasks.append((*operands, used, left, right, _halved(matrix), first, last))
        _run(products.multiply_transposed, tasks, matrices)
