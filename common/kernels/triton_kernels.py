"""The GPU's inner loops. They must be launched with `enable_fp_fusion=False`.

A pointer that is None drops its part of a kernel at compile time. Offsets are 64 bits wide,
since one tensor may hold more than 2³¹ entries.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from ef21.common.kernels import backend

_NEGLIGIBLE = tl.constexpr(backend.NEGLIGIBLE)
_NEGLIGIBLE_ROOT = tl.constexpr(backend.NEGLIGIBLE_ROOT)


@triton.jit
def places_of(number, block: tl.constexpr):
    return number.to(tl.int64) * block + tl.arange(0, block)


@triton.jit
def _average(old, new, keep, take):
    mixed = keep * old + take * new
    return tl.where(tl.abs(mixed) < _NEGLIGIBLE, 0.0, mixed)


@triton.jit
def advance(target, estimate, gradient, keep, take, places, inside):
    """Update the momentum, and return target − estimate."""
    value = tl.load(target + places, inside, other=0.0)
    if gradient is not None:
        value = _average(value, tl.load(gradient + places, inside, other=0.0), keep, take)
        tl.store(target + places, value, inside)
    if estimate is not None:
        value -= tl.load(estimate + places, inside, other=0.0)
    return value


@triton.jit
def add_values(vector, indices, codes, count, scale, weight, block: tl.constexpr):
    places = places_of(tl.program_id(0), block)
    inside = places < count
    values = tl.load(codes + places, inside, other=0).to(tl.float32) * scale * weight
    if indices is not None:
        places = tl.load(indices + places, inside, other=0).to(tl.int64) & 0xFFFFFFFF
    tl.store(vector + places, tl.load(vector + places, inside) + values, inside)


@triton.jit
def add_product(
    vector,
    left,
    right,
    rank,
    rows,
    columns,
    scale,
    weight,
    height: tl.constexpr,
    width: tl.constexpr,
):
    across = tl.cdiv(columns, width)
    i = places_of(tl.program_id(0) // across, height)
    j = places_of(tl.program_id(0) % across, width)
    total = tl.zeros((height, width), tl.float32)
    for _ in range(rank):
        column = tl.load(left + i, i < rows, other=0).to(tl.float32)
        row = tl.load(right + j, j < columns, other=0).to(tl.float32)
        total += column[:, None] * row[None, :]
        left += rows
        right += columns
    cells = vector + i[:, None] * columns + j[None, :]
    inside = (i < rows)[:, None] & (j < columns)[None, :]
    tl.store(cells, tl.load(cells, inside) + total * scale * weight, inside)


@triton.jit
def descend(x, direction, size, rate, keep, block: tl.constexpr):
    places = places_of(tl.program_id(0), block)
    inside = places < size
    moved = keep * tl.load(x + places, inside) - rate * tl.load(direction + places, inside)
    tl.store(x + places, moved, inside)


@triton.jit
def adam(
    x,
    estimate,
    gradient,
    second_moment,
    size,
    rate,
    keep,
    beta,
    correction,
    epsilon,
    take,
    block: tl.constexpr,
):
    places = places_of(tl.program_id(0), block)
    inside = places < size
    slope = tl.load(estimate + places, inside, other=0.0)
    slope = tl.where(tl.abs(slope) < _NEGLIGIBLE_ROOT, 0.0, slope)
    own = tl.load(gradient + places, inside, other=0.0)
    own = tl.where(tl.abs(own) < _NEGLIGIBLE_ROOT, 0.0, own)
    moment = _average(tl.load(second_moment + places, inside, other=1.0), own * own, beta, take)
    tl.store(second_moment + places, moment, inside)
    direction = tl.div_rn(slope, tl.sqrt_rn(moment * correction) + epsilon)
    tl.store(x + places, keep * tl.load(x + places, inside) - rate * direction, inside)


@triton.jit
def subtract(target, estimate, gradient, keep, take, out, size, block: tl.constexpr):
    places = places_of(tl.program_id(0), block)
    value = advance(target, estimate, gradient, keep, take, places, places < size)
    if out is not None:
        tl.store(out + places, value, places < size)


@triton.jit
def project(
    target,
    estimate,
    gradient,
    keep,
    take,
    factor,
    partials,
    rank,
    kept,
    summed,
    kept_stride,
    summed_stride,
    stretch,
    ranks: tl.constexpr,
    side: tl.constexpr,
):
    """partials[s, k, i] = Σⱼ factor[k, j]·M[i, j], over the s-th `stretch` of j.

    The strides choose between the matrix and its transpose. Stretches give a wide matrix enough
    programs, and summing them afterwards, without atomics, keeps the result repeatable.
    """
    i, k = places_of(tl.program_id(0), side), tl.arange(0, ranks).to(tl.int64)
    number = tl.program_id(1).to(tl.int64)
    total = tl.zeros((ranks, side), tl.float32)
    for step in range(0, stretch, side):
        j = number * stretch + step + tl.arange(0, side)
        places = j[:, None] * summed_stride + i[None, :] * kept_stride
        inside = (j < summed)[:, None] & (i < kept)[None, :]
        value = advance(target, estimate, gradient, keep, take, places, inside)
        known = (k < rank)[:, None] & (j < summed)[None, :]
        weights = tl.load(factor + k[:, None] * summed + j[None, :], known, other=0.0)
        total = tl.dot(weights, value, total, input_precision="ieee")
    cells = partials + (number * rank + k[:, None]) * kept + i[None, :]
    tl.store(cells, total, (k < rank)[:, None] & (i < kept)[None, :])
