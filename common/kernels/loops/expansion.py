"""Adding the matrix that a message's factors stand for, with the bits that vector.proto defines."""

import numpy as np

from ef21.common.kernels.loops.elementwise import add_dense, clear, copy
from ef21.common.kernels.loops.jit import (
    LINE,
    AnyCodes,
    Floats,
    Scalar,
    as_bits,
    exact,
    flat,
    inlined,
    on_stack,
    padded,
    to_line,
)
from ef21.common.kernels.loops.registers import HEIGHT, WIDTH, exact_outer, paired_outer

_SMALL_CODE = 255
"""Up to here every sum is exact, so integers give the bits that floats would."""
_STRIP = 768
_STRIDE = _STRIP + LINE

_new_tile = on_stack(HEIGHT * _STRIDE)


def room_for(rank: int, rows: int) -> int:
    """The floats of scratch space that `add_product` needs for that many rows."""
    return rank * (_STRIDE + rows + 3 * LINE) + _STRIDE + LINE


@inlined
def _is_small(factor: AnyCodes, size: Scalar, first: Scalar, count: Scalar) -> bool:
    """Whether these columns of a factor hold small integers."""
    if factor.itemsize == 4:
        return False
    least, most = np.int16(0), np.int16(0)
    for start in range(first, len(factor), size):
        some = factor[start : start + count]
        for j in range(len(some)):
            least, most = min(least, np.int16(some[j])), max(most, np.int16(some[j]))
    return bool(least >= -_SMALL_CODE and most <= _SMALL_CODE)


@inlined
def _lay_out(
    factor: AnyCodes, size: Scalar, count: Scalar, paired: bool, lines: Floats, stride: Scalar
) -> None:
    """Copy the first columns of a factor to lines, and a few zeros after them."""
    for k, start in enumerate(range(0, len(factor), 2 * size if paired else size)):
        line, low = lines[k * stride :], factor[start : start + count]
        clear(line[count : count + HEIGHT])
        if paired:
            pairs, high = as_bits(line), factor[start + size :]
            for j in range(count):
                pairs[j] = (np.int32(high[j]) << 16 if len(high) else 0) | np.int32(low[j]) & 0xFFFF
        else:
            copy(low, line)


@inlined
def _is_blank(lines: Floats, stride: Scalar, depth: Scalar) -> bool:
    """Whether the next rows are zero in every direction, as most of a large table's are."""
    words = as_bits(lines)
    for k in range(depth):
        union = np.uint32(0)
        for i in range(HEIGHT):
            union |= words[np.uint64(k * stride + i)]
        if union:
            return False
    return True


@exact
def add_product(
    out: Floats,
    skip: int,
    codes: AnyCodes,
    rows: int,
    columns: int,
    scale: float,
    weight: float,
    room: Floats,
) -> None:
    """Add weight·scale·leftᵀ·right to `out`, which begins `skip` entries into the matrix."""
    rank, top, tile = len(codes) // (rows + columns), skip // columns, flat(_new_tile())
    left, right = codes[: rank * rows], codes[rank * rows : rank * (rows + columns)]
    height = -(-(skip + len(out)) // columns) - top
    paired = _is_small(left, rows, top, height) and _is_small(right, columns, np.int64(0), columns)
    depth, stride = (rank + 1) // 2 if paired else rank, padded(_STRIDE + height + HEIGHT, LINE)
    rights = room[to_line(room) :]
    lefts = rights[_STRIDE:]
    _lay_out(left[top:], rows, height, paired, lefts, stride)
    for start in range(0, columns, _STRIP):
        width = min(_STRIP, columns - start)
        _lay_out(right[start:], columns, width, paired, rights, stride)
        for row in range(0, height, HEIGHT):
            corner = (top + row) * columns + start - skip
            blank = not depth or (paired and _is_blank(lefts[row:], stride, depth))
            for j in range(0, 0 if blank else width, WIDTH):
                # Meanwhile it fetches the entries that the next rows will be added to.
                part, i = divmod(j // WIDTH, HEIGHT)
                ahead = (out, corner + (HEIGHT + i) * columns + part * depth * LINE, LINE)
                a, b, sums = (lefts, row, stride), (rights, j, stride), (tile, j, _STRIDE)
                if paired:
                    paired_outer(a, b, sums, ahead, depth)
                else:
                    exact_outer(a, b, sums, ahead, depth)
            for i in range(HEIGHT):
                first = corner + i * columns
                low, high = max(-first, 0), min(width, len(out) - first)
                if low < high and blank:
                    _add_zeros(out[first + low : first + high], scale, weight)
                elif low < high:
                    add_dense(out[first + low :], tile[i * _STRIDE :][low:high], scale, weight)


@inlined
def _add_zeros(out: Floats, scale: float, weight: float) -> None:
    """Which may turn −0 into +0."""
    for j in range(len(out)):
        out[j] += np.float32(0) * np.float32(scale) * np.float32(weight)
