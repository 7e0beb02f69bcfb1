"""The small algebra between products: orthonormalizing, fitting and quantizing factors.

A factor holds one direction a row: `left` is rank × rows and `right` is rank × columns.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ef21.common.kernels.loops.elementwise import clear, peak_magnitude
from ef21.common.kernels.loops.jit import (
    INFINITE,
    AnyCodes,
    Floats,
    Scalar,
    exact,
    flat,
    inlined,
    reordered,
)
from ef21.common.kernels.loops.quantizer import dot, quantize

Square: TypeAlias = NDArray[np.float64]
"""Scratch space of rank × rank."""

_STRIP = 1024
"""The columns of a factor that stay in a cache while all its directions meet."""
_DEPENDENT = 1e-8
"""A direction that keeps less than this share of its square norm repeats the earlier ones."""
_UNFIT = 0.01
"""The same for quantized directions, of which such a one is left out of the fit."""
_FAINT = 0.01
"""A row is faint if it holds less than this share of what the mean row does."""
_DITHER = 0.03
_TOO_LARGE = INFINITE - (16 << 23)
"""A receiver refuses factors whose product could overflow, so 16 doublings must stay finite."""


@inlined
def _rescale(line: Floats, times: Scalar) -> None:
    for j in range(len(line)):
        line[j] = np.float64(line[j]) * times


@reordered
def _gram(factor: Floats, gram: Square) -> None:
    """Fill the upper triangle with the directions' dot products, eight at a time."""
    rank, last = len(factor), len(factor) - 1
    gram[:] = 0
    for start in range(0, factor.shape[1], _STRIP):
        at = slice(start, start + _STRIP)
        for k in range(0, rank, 2):
            one, two = factor[k][at], factor[min(k + 1, last)][at]
            for other in range(k, rank, 4):
                a, b = factor[other][at], factor[min(other + 1, last)][at]
                c, d = factor[min(other + 2, last)][at], factor[min(other + 3, last)][at]
                p = q = r = s = t = u = v = w = 0.0
                for j in range(len(one)):
                    x, y = np.float64(one[j]), np.float64(two[j])
                    p, q, r, s = p + x * a[j], q + x * b[j], r + x * c[j], s + x * d[j]
                    t, u, v, w = t + y * a[j], u + y * b[j], v + y * c[j], w + y * d[j]
                for i, total in enumerate((p, q, r, s, t, u, v, w)):
                    if k + i // 4 < rank and other + i % 4 < rank:
                        gram[k + i // 4, other + i % 4] += total


@exact
def _factorize(factor: Floats, root: Square, least: float) -> bool:
    """Find the Cholesky root of the directions' dot products, and return whether all was finite.

    It is mirrored about a diagonal of reciprocals. A direction that keeps less than the share
    `least` of its square norm gets zeros.
    """
    _gram(factor, root)
    for k in range(len(root)):
        whole = root[k, k]
        if not whole < np.inf:
            return False
        for earlier in range(k):
            for other in range(k, len(root)):
                root[k, other] -= root[earlier, k] * root[earlier, other]
        root[k, k] = 1 / np.sqrt(root[k, k]) if root[k, k] > least * whole else 0.0
        for other in range(k + 1, len(root)):
            root[k, other] = root[other, k] = root[k, other] * root[k, k]
    return True


@reordered
def _substitute(factor: Floats, root: Square, way: Scalar) -> None:
    """Solve the root's lower triangle for each column, or its upper one if `way` is −1."""
    rank = len(factor)
    for start in range(0, factor.shape[1], _STRIP):
        at = slice(start, start + _STRIP)
        for k in range(0, rank, 1) if way > 0 else range(rank - 1, -1, -1):
            line, (first, end) = factor[k][at], (0, k) if way > 0 else (k + 1, rank)
            for other in range(first, end, 4):
                a, b = factor[other][at], factor[min(other + 1, end - 1)][at]
                c, d = factor[min(other + 2, end - 1)][at], factor[min(other + 3, end - 1)][at]
                p, q, r, s = _four(root[k][other:end])
                for j in range(len(line)):
                    line[j] -= p * a[j] + q * b[j] + r * c[j] + s * d[j]
            _rescale(line, root[k, k])


@inlined
def _four(line: Square) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """The first entries, and zeros past the end."""
    count, zero = len(line), np.float32(0)
    return (
        np.float32(line[0]),
        np.float32(line[1]) if count > 1 else zero,
        np.float32(line[2]) if count > 2 else zero,
        np.float32(line[3]) if count > 3 else zero,
    )


@exact
def orthonormalize(factor: Floats, root: Square) -> bool:
    """As Gram-Schmidt does, clearing dependent directions. Return whether all was finite."""
    finite = _factorize(factor, root, _DEPENDENT)
    _substitute(factor, root, np.int64(1))
    return finite


@exact
def drop_faint(left: Floats, weights: Floats) -> None:
    """Clear the rows in which the directions hold next to nothing. `weights` is scratch."""
    clear(weights)
    for k in range(len(left)):
        direction = left[k]
        for row in range(len(weights)):
            weights[row] += direction[row] * direction[row]
    least = np.float32(_FAINT * dot(flat(left), flat(left)) / len(weights))
    for k in range(len(left)):
        direction = left[k]
        for row in range(len(weights)):
            direction[row] = np.float32(0) if weights[row] < least else direction[row]


@exact
def quantize_left(left: Floats, root: Square, bits: int, codes: AnyCodes) -> float:
    """Orthonormalize and quantize, leaving in `left` what the receiver sees. Return the step."""
    if not orthonormalize(left, root):
        return np.nan
    numbers = flat(left)
    step = quantize(numbers, bits, codes)
    for j in range(len(numbers)):
        numbers[j] = np.float32(codes[j]) * np.float32(step)
    return step


@exact
def quantize_right(left: Floats, right: Floats, root: Square, bits: int, codes: AnyCodes) -> float:
    """Turn right = left·M into the least-squares solution of leftᵀ·right ≈ M, and quantize it.

    The codes go after the left factor's. Return the step.
    """
    _factorize(left, root, _UNFIT)
    for way in (1, -1):
        _substitute(right, root, way)
    if peak_magnitude(flat(right)) >= _TOO_LARGE:
        return np.nan
    return quantize(flat(right), bits, codes[left.size :])


@exact
def refresh(right: Floats, seed: int) -> None:
    """Make the next round's start: unit directions plus a little noise.

    The noise revives a direction that vanished, and reaches rows and columns that a start with
    exact zeros would never see.
    """
    columns = right.shape[1]
    noise = np.float32(_DITHER / np.sqrt(columns) / 2**31)
    for k in range(len(right)):
        square = dot(right[k], right[k])
        _rescale(right[k], 1 / np.sqrt(square) if square > 0 else 0.0)
        for j in range(columns):
            mixed = np.uint32(np.uint32(seed + k * columns + j) * np.uint32(0x9E3779B1))
            mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B))
            mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(13))) * np.uint32(0xC2B2AE35))
            right[k, j] += noise * np.float32(np.int32(mixed))
