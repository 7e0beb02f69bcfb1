"""The backend for any other device, in plain torch. It works in blocks to keep scratch small."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ef21.common.kernels.backend import (
    NEGLIGIBLE,
    NEGLIGIBLE_ROOT,
    Backend,
    Matrix,
    Residual,
    Selection,
    Span,
    require_fit,
)
from ef21.common.kernels.loops.quantizer import choose_step
from ef21.common.payload import Dense, Factors, Sparse, Terms, Values

BLOCK = 1 << 22
LAST_INDEX = (1 << 32) - 1


def round_scalar(scalar: float) -> float:
    return float(np.float32(scalar))


def complement(weight: float) -> float:
    """1 − weight, as float32 arithmetic gives it."""
    return float(np.float32(1) - np.float32(weight))


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(BLOCK, dim=-1) for tensor in tensors), strict=True)


def _average(old: Tensor, new: Tensor, keep: float, take: float) -> None:
    old.mul_(keep).add_(new * take)
    old.masked_fill_(old.abs() < NEGLIGIBLE, 0)


def _widen(tensor: Tensor) -> Tensor:
    """A float64 root or quotient rounds to the correct float32, which torch's own may not be."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def _row_blocks(matrix: Matrix) -> Iterator[tuple[slice, Span]]:
    (start, end, piece, skip), columns = matrix.span, matrix.right.shape[1]
    height = max(BLOCK // columns, 1)
    for row in range(0, matrix.left.shape[1], height):
        first = row * columns
        last = min(start + first + height * columns, end)
        yield slice(row, row + height), Span(start + first, last, piece, skip + first)


def gradient_of(residual: Residual, span: Span) -> Tensor | None:
    if residual.gradient is None:
        return None
    return residual.gradient[span.piece].detach().narrow(0, span.skip, span.end - span.start)


class Portable(Backend):
    def upload(self, array: NDArray[Any], device: torch.device) -> Tensor:
        """Copy an array to the device. Indices arrive as int32 with the same bits."""
        host = torch.from_numpy(array.view(np.int32) if array.dtype == np.uint32 else array)
        if device.type == "cuda":
            return host.pin_memory().to(device, non_blocking=True)
        return host.to(device)

    def download(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Copy tensors of one type to the host, waiting for the device once."""
        if not tensors:
            return []
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors])
        host = torch.empty(len(joined), dtype=joined.dtype, device="cpu", pin_memory=joined.is_cuda)
        pieces = host.copy_(joined).split([tensor.numel() for tensor in tensors])
        return [piece.view(like.shape).numpy() for piece, like in zip(pieces, tensors, strict=True)]

    def add(self, vector: Tensor, terms: Terms) -> None:
        for weight, part in ((weight, part) for weight, payload in terms for part in payload):
            out = vector.detach()[part.offset :]
            codes = self.upload(part.values.codes, vector.device)
            scalars = round_scalar(part.values.scale), round_scalar(weight)
            if isinstance(part, Factors):
                self.add_factors(out.narrow(0, 0, part.rows * part.columns), part, codes, *scalars)
            elif isinstance(part, Dense):
                self.add_dense(out.narrow(0, 0, len(codes)), codes, *scalars)
            else:
                require_fit(len(part.indices) == len(codes))
                require_fit(not len(codes) or int(part.indices[-1]) < len(out))
                self.add_sparse(out, part, codes, *scalars)

    def add_dense(self, out: Tensor, codes: Tensor, scale: float, weight: float) -> None:
        for block, numbers in _blocks(out, codes):
            block.add_(numbers.float() * scale * weight)

    def add_sparse(
        self, out: Tensor, part: Sparse, codes: Tensor, scale: float, weight: float
    ) -> None:
        indices = self.upload(part.indices, out.device).long() & LAST_INDEX
        out[indices] += codes.float() * scale * weight

    def add_factors(
        self, out: Tensor, part: Factors, codes: Tensor, scale: float, weight: float
    ) -> None:
        # Not a matrix product, whose order and precision depend on the device and on settings.
        left, right = codes.float().split([part.rank * part.rows, part.rank * part.columns])
        left, right = left.view(-1, part.rows), right.view(-1, part.columns)
        height = max(BLOCK // part.columns, 1)
        blocks = out.view(part.rows, part.columns).split(height)
        for block, lefts in zip(blocks, left.split(height, dim=1), strict=True):
            total = torch.zeros_like(block)
            for column, row in zip(lefts, right, strict=True):
                total += column[:, None] * row
            block.add_(total.mul_(scale).mul_(weight))

    def descend(self, x: Tensor, direction: Tensor, rate: float, keep: float) -> None:
        for block, slope in _blocks(x.detach(), direction):
            block.mul_(round_scalar(keep)).sub_(slope * round_scalar(rate))

    def adam(
        self, x: Tensor, estimate: Tensor, gradient: Tensor, second_moment: Tensor, *scalars: float
    ) -> None:
        rate, keep, beta, correction, epsilon = map(round_scalar, scalars)
        for block, *slopes, moment in _blocks(x, estimate, gradient, second_moment):
            slope, own = (s.masked_fill(s.abs() < NEGLIGIBLE_ROOT, 0) for s in slopes)
            _average(moment, own * own, beta, complement(beta))
            spread = _widen(moment * correction).sqrt_().float() + epsilon
            direction = (_widen(slope) / spread).float().to(x.device)
            self.descend(block, direction, rate, keep)

    def blend(self, target: Tensor, gradient: Tensor, eta: float) -> None:
        for old, new in _blocks(target, gradient.detach()):
            _average(old, new, complement(eta), round_scalar(eta))

    def fade(self, vector: Tensor, share: float) -> None:
        zeros = vector.new_zeros(min(vector.shape[-1], BLOCK))
        for block in vector.split(BLOCK, dim=-1):
            self.blend(block, zeros[: block.shape[-1]], share)

    def all_finite(self, pieces: Sequence[Tensor]) -> bool:
        ends = [end for piece in pieces if piece.numel() for end in torch.aminmax(piece.detach())]
        return not ends or bool(torch.stack(ends).isfinite().all())

    def norms(self, pieces: Sequence[Tensor]) -> list[float]:
        norms = torch.stack([torch.linalg.vector_norm(piece.detach()) for piece in pieces]).tolist()
        # The squares may have overflowed float32.
        wide = (math.sqrt(self.squared_distance(piece, None)) for piece in pieces)
        return list(wide) if math.inf in norms else norms

    def squared_distance(self, target: Tensor, estimate: Tensor | None) -> float:
        differences = (
            target.split(BLOCK, dim=-1)
            if estimate is None
            else (first - second for first, second in _blocks(target, estimate))
        )
        return float(sum(_widen(block).square_().sum() for block in differences))

    def evaluate(self, residual: Residual, span: Span) -> Tensor:
        """A span of the residual on its device, for reading only."""
        target = residual.target[span.start : span.end]
        if (gradient := gradient_of(residual, span)) is not None:
            self.blend(target, gradient, residual.eta)
        if residual.estimate is None:
            return target
        return target - residual.estimate[span.start : span.end]

    def read(self, residual: Residual, spans: Sequence[Span]) -> list[NDArray[np.float32]]:
        return self.download([self.evaluate(residual, span) for span in spans])

    def quantize(self, residual: Residual, bits: int) -> Values:
        numbers = self.evaluate(residual, *residual.spans())
        wide = _widen(numbers)
        peak, mean_square = torch.stack([wide.abs().max(), wide.square().mean()]).tolist()
        step = choose_step(peak, mean_square, bits)
        if not step > 0:
            return Values(np.zeros(len(numbers), np.int8), step)
        # CUDA would turn division by a plain number into a product, which rounds differently.
        codes = (numbers / numbers.new_tensor(step)).round_()
        return Values(self.download([codes.short() if bits == 16 else codes.char()])[0], step)

    def signs(self, residual: Residual) -> Values:
        numbers = self.evaluate(residual, *residual.spans())
        negative = functional.pad((numbers < 0).byte(), (0, -len(numbers) % 8)).view(-1, 8)
        shifts = torch.arange(8, dtype=torch.uint8, device=numbers.device)
        (packed,) = self.download([(negative << shifts).sum(1, dtype=torch.uint8)])
        bits = np.unpackbits(packed, count=len(numbers), bitorder="little").view(np.int8)
        return Values(1 - 2 * bits, round_scalar(float(_widen(numbers).abs().mean())))

    def select(self, residual: Residual, k: int, threshold: int) -> Selection:
        # A key holds a magnitude above the complement of its index, so no two of them tie.
        keys = torch.empty(0, dtype=torch.int64, device=residual.target.device)
        for start, end, piece, _ in residual.spans():
            for first in range(start, end, BLOCK):
                span = Span(first, min(first + BLOCK, end), piece, first - start)
                magnitudes = self.evaluate(residual, span).view(torch.int32) & 0x7FFFFFFF
                places = (magnitudes >= threshold).nonzero()[:, 0]
                found = (magnitudes[places].long() << 32) | (LAST_INDEX - first - places)
                keys = torch.cat([keys, found])
                if len(keys) > 2 * k:
                    keys = keys.topk(k, sorted=False).values
        if len(keys) > k:
            keys = keys.topk(k, sorted=False).values
        indices = (LAST_INDEX - (keys & LAST_INDEX)).sort().values
        values = residual.target[indices]
        if residual.estimate is not None:
            values -= residual.estimate[indices]
        low_words, bits = self.download([indices.int(), values.view(torch.int32)])
        cutoff = int(keys.min()) >> 32 if len(keys) == k else 0
        return Selection(low_words.view(np.uint32), bits.view(np.float32), cutoff)

    def multiply(self, residual: Residual, matrices: Sequence[Matrix]) -> None:
        device = residual.target.device
        with torch.autocast(device.type, enabled=False):
            lefts = [self.left_of(residual, m, self.upload(m.right, device)) for m in matrices]
        for matrix, left in zip(matrices, self.download(lefts), strict=True):
            matrix.left[:] = left

    def multiply_transposed(self, residual: Residual, matrices: Sequence[Matrix]) -> None:
        device = residual.target.device
        with torch.autocast(device.type, enabled=False):
            rights = [self.right_of(residual, m, self.upload(m.left, device)) for m in matrices]
        for matrix, right in zip(matrices, self.download(rights), strict=True):
            matrix.right[:] = right

    def left_of(self, residual: Residual, matrix: Matrix, right: Tensor) -> Tensor:
        blocks = (self.evaluate(residual, span) for _, span in _row_blocks(matrix))
        return torch.cat([right @ block.view(-1, right.shape[1]).T for block in blocks], dim=1)

    def right_of(self, residual: Residual, matrix: Matrix, left: Tensor) -> Tensor:
        right = left.new_zeros(matrix.right.shape)
        for rows, span in _row_blocks(matrix):
            right.addmm_(left[:, rows], self.evaluate(residual, span).view(-1, right.shape[1]))
        return right
