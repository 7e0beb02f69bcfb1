"""Products of M = target − estimate with a thin factor. Their bits repeat on one machine.

A factor holds one direction a row: `left` is rank × rows and `right` is rank × columns. M exists a
tile at a time, and the next tile is fetched from memory while this one is multiplied. No sum
depends on how the work is divided among calls.
"""

import numpy as np

from ef21.common.kernels.loops.elementwise import advance, clear, copy
from ef21.common.kernels.loops.jit import (
    LINE,
    Floats,
    Indices,
    Scalar,
    as_bits,
    exact,
    flat,
    inlined,
    on_stack,
    padded,
    to_line,
)
from ef21.common.kernels.loops.registers import (
    HEIGHT,
    LANES,
    VECTORS,
    WIDTH,
    add_halved_outer,
    add_outer,
    dots,
    halved_dots,
)

_STRIP = 896
"""The most columns of a tile."""
_DEPTH = 48
"""The rows of a tile of `multiply_transposed`, whose inner loop thus prefetches about one row."""

_new_sums = on_stack(2 * LANES)


def room_for(rank: int) -> int:
    """The floats of scratch space that either product needs."""
    return (rank + HEIGHT + _DEPTH + 2) * (_STRIP + LINE + _DEPTH)


@inlined
def _strip_width(columns: Scalar) -> Scalar:
    """Of about equal strips."""
    strips = -(-columns // _STRIP)
    return -(-columns // (strips * WIDTH)) * WIDTH


@inlined
def _upcoming(turn: Scalar, vectors: tuple[Floats, Floats, Floats]) -> tuple[Floats, Scalar]:
    """Take the vectors that are not empty in turns. Return one, and how often it has had a turn."""
    target, estimate, gradient = vectors
    if not len(estimate):
        estimate, gradient = gradient, estimate
    if len(gradient):
        return (target, estimate, gradient)[turn % 3], turn // 3
    return ((target, estimate)[turn % 2], turn // 2) if len(estimate) else (target, turn)


@inlined
def _halve(low: Floats, high: Floats, count: Scalar, out: Floats) -> None:
    """Cut two rows to bfloat16, a pair in each float's place. Rounding could lose a NaN."""
    first, second, pairs = as_bits(low), as_bits(high), as_bits(out)
    for j in range(count):
        pairs[j] = first[j] >> np.uint32(16) | second[j] & np.uint32(0xFFFF0000)


@inlined
def _enter(sums: Floats, directions: Floats, row: Scalar, height: Scalar) -> None:
    for k in range(len(directions)):
        line = directions[k, row:]
        # A loop of fixed length is unrolled.
        for i in range(HEIGHT):
            if i < height:
                line[i] += sums[i * VECTORS + k]


@exact
def multiply(
    target: Floats,
    estimate: Floats,
    gradient: Floats,
    eta: float,
    left: Floats,
    right: Floats,
    halved: bool,
    top: int,
    bottom: int,
    room: Floats,
) -> None:
    """For the rows from `top` to `bottom`, update the momentum and set left = right·Mᵀ."""
    (rank, columns), sums = right.shape, flat(_new_sums())
    groups, packing = -(-rank // VECTORS), 2 if halved else 1
    for k in range(rank):
        clear(left[k, top:bottom])
    strip = _strip_width(columns)
    for start in range(0, columns, strip):
        width = min(strip, columns - start)
        vectors = -(-width // (packing * LANES))
        length, spare = vectors * LANES, room[to_line(room) :]
        stride, tile = padded(length, LANES), spare[_STRIP:]
        clear(spare[: _STRIP + (HEIGHT + groups * VECTORS) * stride])
        for k in range(rank):
            line = tile[(HEIGHT + k) * stride :]
            copy(right[k, start : start + width], spare if halved else line)
            if halved:
                _halve(spare, spare[length:], length, line)
        for row in range(top, bottom, HEIGHT):
            height, corner = min(HEIGHT, bottom - row), row * columns + start
            for i in range(height):
                line = tile[i * stride :]
                out = spare if halved else line
                advance(out[:width], target, estimate, gradient, eta, corner + i * columns)
                if halved:
                    _halve(spare, spare[length:], length, line)
            for group in range(groups):
                vector, i = _upcoming(group, (target, estimate, gradient))
                ahead = (vector, corner + (HEIGHT + min(i, HEIGHT - 1)) * columns, packing * LANES)
                first = group * VECTORS
                directions = (tile, (HEIGHT + first) * stride, stride)
                if halved:
                    halved_dots((tile, 0, stride), directions, (sums, 0, 0), ahead, vectors)
                else:
                    dots((tile, 0, stride), directions, (sums, 0, 0), ahead, vectors)
                _enter(sums, left[first : first + VECTORS], row, height)


@exact
def list_used(left: Floats, used: Indices) -> Scalar:
    """Fill the front of `used` with the rows in which any direction is not zero, and count them."""
    used[:] = 0
    for k in range(len(left)):
        direction = left[k]
        for row in range(len(used)):
            used[row] |= np.uint32(direction[row] != 0)
    count = np.uint64(0)
    for row in range(len(used)):
        is_used, used[count] = used[row], row
        count += np.uint64(is_used)
    return np.int64(count)


@exact
def multiply_transposed(
    target: Floats,
    estimate: Floats,
    used: Indices,
    left: Floats,
    right: Floats,
    halved: bool,
    first: int,
    last: int,
    room: Floats,
) -> None:
    """For the columns from `first` to `last`, set right = left·M. Only `used` rows are read."""
    strip = _strip_width(last - first)
    for start in range(first, last, strip):
        width = min(strip, last - start)
        _sum_strip(target, estimate, used, left, right, halved, start, width, room)


@inlined
def _sum_strip(
    target: Floats,
    estimate: Floats,
    used: Indices,
    left: Floats,
    right: Floats,
    halved: bool,
    start: int,
    width: int,
    room: Floats,
) -> None:
    (rank, columns), spare, none = right.shape, room[to_line(room) :], room[:0]
    groups, packing = -(-rank // HEIGHT), 2 if halved else 1
    stride, ranks, tile = padded(width, WIDTH), groups * HEIGHT, spare[2 * _STRIP :]
    sums, weights = tile[_DEPTH * stride :], tile[(_DEPTH + ranks) * stride :]
    # With few directions, a tile is best kept in the nearest cache.
    height = min(16 * groups, _DEPTH)
    clear(tile[: height * stride])
    clear(sums[: ranks * (stride + height)])
    for top in range(0, len(used), height):
        rows = used[top : top + height]
        depth = -(-len(rows) // packing)
        for i in range(depth):
            line, weight = tile[i * stride :], weights[i * ranks :]
            if not halved:
                advance(line[:width], target, estimate, none, 0.0, rows[i] * columns + start)
                copy(left[:, rows[i]], weight)
                continue
            # A last row with no partner is taken twice, once with weights of zero.
            low, high, pair = spare, spare[_STRIP:], rows[2 * i : 2 * i + 2]
            advance(low[:width], target, estimate, none, 0.0, pair[0] * columns + start)
            advance(high[:width], target, estimate, none, 0.0, pair[-1] * columns + start)
            _halve(low, high, width, line)
            copy(left[:, pair[0]], low)
            copy(left[:, pair[-1]], high)
            if len(pair) == 1:
                clear(high[:rank])
            _halve(low, high, rank, weight)
        for j in range(0, width, WIDTH):
            for group in range(groups):
                vector, i = _upcoming(j // WIDTH * groups + group, (target, estimate, none))
                coming = used[min(top + height + min(i, height - 1), len(used) - 1)]
                ahead, first = (vector, coming * columns + start, packing * LINE), group * HEIGHT
                out = (sums, first * stride + j, stride)
                if halved:
                    add_halved_outer((weights, first, ranks), (tile, j, stride), out, ahead, depth)
                else:
                    add_outer((weights, first, ranks), (tile, j, stride), out, ahead, depth)
    for k in range(rank):
        copy(sums[k * stride : k * stride + width], right[k, start:])
