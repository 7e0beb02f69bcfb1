"""The block-adaptive Rice code that vector.proto defines, for index gaps and value codes alike.

Symbols exist one block at a time, on the stack. A short block is filled up with zeros, so that the
loops over it have a fixed length and become a few vector instructions.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ef21.common.kernels.loops.jit import (
    AnyCodes,
    Codes,
    Indices,
    Scalar,
    as_words,
    exact,
    inlined,
    leading_zeros,
    on_stack,
    trailing_zeros,
)

Symbols: TypeAlias = NDArray[np.uint32]
Words: TypeAlias = NDArray[np.uint64]
Stream: TypeAlias = NDArray[np.uint8]

BLOCK = 64
MAX_SYMBOL_BITS = 34
"""No block costs more than this for each symbol, plus one header."""
SPARE_WORDS = 2
"""Words that must follow a stream, since bits are moved a word at a time. A reader's are zero."""
BROKEN = -1
NO_STREAM: Stream = np.empty(0, np.uint8)
"""Writing to it only measures."""

_MODE_BITS = 6
_UNARY = 32
"""A mode is the width of the low parts, plus this flag if high parts follow in unary."""
_NEVER = 1 << 60
_GROUP = 8
"""This many low parts of at most this many bits move as one word."""

_new_block = on_stack(BLOCK)


@inlined
def _bit_length(value: Scalar) -> Scalar:
    return 64 - leading_zeros(np.uint64(value))


@inlined
def _cost(block: Symbols, count: Scalar, mode: Scalar) -> Scalar:
    width, high = mode & (_UNARY - 1), 0
    for j in range(BLOCK):
        high += np.int64(block[j]) >> width
    if mode & _UNARY:
        return count * (width + 1) + high
    return _NEVER if high else count * width


@inlined
def _choose_mode(block: Symbols, count: Scalar, previous: Scalar) -> tuple[Scalar, Scalar]:
    """The cheapest mode and its bits, header included."""
    block[count:] = 0
    total, union = np.int64(0), np.int64(0)
    for j in range(BLOCK):
        total += np.int64(block[j])
        union |= np.int64(block[j])
    best, least = previous, _cost(block, count, previous)
    width = _bit_length(union)
    if width < _UNARY and count * width + _MODE_BITS < least:
        best, least = width, count * width + _MODE_BITS
    # The best Rice parameter is within one of log2 of the mean, and takes over a bit a symbol.
    if least > count + _MODE_BITS:
        centre = min(_bit_length(total // count), _UNARY - 1)
        for mode in range(_UNARY + max(centre - 2, 0), _UNARY + centre + 1):
            cost = _cost(block, count, mode) + _MODE_BITS
            if cost < least:
                best, least = mode, cost
    return best, least + 1


@inlined
def _put(words: Words, position: Scalar, value: Scalar) -> None:
    word, shift = np.uint64(position >> 6), np.uint64(position & 63)
    words[word] |= np.uint64(value) << shift
    words[word + np.uint64(1)] |= np.uint64(value) >> np.uint64(1) >> (np.uint64(63) - shift)


@inlined
def _peek(words: Words, position: Scalar) -> Scalar:
    """The 64 bits from `position` on."""
    word, shift = np.uint64(position >> 6), np.uint64(position & 63)
    upper = words[word + np.uint64(1)] << np.uint64(1) << (np.uint64(63) - shift)
    return words[word] >> shift | upper


@inlined
def _put_low_parts(
    words: Words, position: Scalar, block: Symbols, count: Scalar, width: Scalar
) -> None:
    mask = (1 << width) - 1
    if width > _GROUP:
        for j in range(count):
            _put(words, position + j * width, np.int64(block[j]) & mask)
    elif width:
        for first in range(0, count, _GROUP):
            group, bits = block[first:], 0
            for j in range(_GROUP):
                bits |= (np.int64(group[j]) & mask) << (j * width)
            _put(words, position + first * width, bits)


@inlined
def _put_high_parts(
    words: Words, position: Scalar, block: Symbols, count: Scalar, width: Scalar
) -> None:
    # Bits gather in a register and reach memory about once a word.
    pending, filled = 0, 0
    for j in range(count):
        filled += np.int64(block[j]) >> width
        if filled > 62:
            _put(words, position, pending)
            position, pending, filled = position + filled, 0, 0
        pending |= 1 << filled
        filled += 1
    _put(words, position, pending)


@inlined
def _write_block(
    words: Words, position: Scalar, block: Symbols, count: Scalar, previous: Scalar
) -> tuple[Scalar, Scalar]:
    """Return the next block's position, and this one's mode."""
    mode, bits = _choose_mode(block, count, previous)
    end, width = position + bits, mode & (_UNARY - 1)
    if len(words):
        words[(position + 63) >> 6 : (end >> 6) + SPARE_WORDS] = 0
        if mode != previous:
            _put(words, position, 1 | mode << 1)
            position += _MODE_BITS
        _put_low_parts(words, position + 1, block, count, width)
        if mode & _UNARY:
            _put_high_parts(words, position + 1 + count * width, block, count, width)
    return end, mode


@exact
def write_codes(codes: AnyCodes, stream: Stream) -> tuple[Scalar, Scalar]:
    """Return the least magnitude and the bytes filled."""
    floor = np.int32(1 << 15)
    for j in range(len(codes)):
        floor = min(floor, np.int32(abs(np.int32(codes[j]))))
    words, block, position, mode = as_words(stream), _new_block(), np.int64(0), np.int64(0)
    for start in range(0, len(codes), BLOCK):
        some = codes[start : start + BLOCK]
        for j in range(len(some)):
            excess, negative = np.int32(abs(np.int32(some[j])) - floor), np.int32(some[j] < 0)
            block[j] = 2 * excess + negative if floor else 2 * excess - negative
        position, mode = _write_block(words, position, block, len(some), mode)
    return floor, (position + 7) >> 3


@exact
def write_indices(indices: Indices, stream: Stream) -> Scalar:
    """Return the bytes filled."""
    words, block, position, mode = as_words(stream), _new_block(), np.int64(0), np.int64(0)
    for start in range(0, len(indices), BLOCK):
        some = indices[start : start + BLOCK]
        block[0] = some[0] - indices[start - 1] - 1 if start else some[0]
        for j in range(len(some) - 1):
            block[j + 1] = some[j + 1] - some[j] - 1
        position, mode = _write_block(words, position, block, len(some), mode)
    return (position + 7) >> 3


@inlined
def _peek_low_parts(
    words: Words, position: Scalar, block: Symbols, count: Scalar, width: Scalar
) -> None:
    mask = np.uint64((1 << width) - 1)
    if width > _GROUP:
        for j in range(count):
            block[j] = _peek(words, position + j * width) & mask
    else:
        for first in range(0, count, _GROUP):
            group, bits = block[first:], _peek(words, position + first * width)
            for j in range(_GROUP):
                group[j] = bits >> np.uint64(j * width) & mask


@inlined
def _read_block(
    words: Words, position: Scalar, end: Scalar, block: Symbols, count: Scalar, mode: Scalar
) -> tuple[Scalar, Scalar]:
    """Return the next block's position or BROKEN, and this one's mode."""
    header = np.int64(_peek(words, position))
    if header & 1:
        mode = header >> 1 & 63
        position += _MODE_BITS
    position, width = position + 1, mode & (_UNARY - 1)
    if position + width * count > end:
        return BROKEN, mode
    _peek_low_parts(words, position, block, count, width)
    position += width * count
    base, ones, union = position, _peek(words, position), 0
    for j in range(count if mode & _UNARY else 0):
        while not ones:
            base += 64
            if base >= end:
                return BROKEN, mode
            ones = _peek(words, base)
        stop = base + trailing_zeros(ones)
        ones &= ones - np.uint64(1)
        union |= stop - position
        block[j] |= (stop - position) << width
        position = stop + 1
    return (BROKEN if union >> (32 - width) else position), mode


@inlined
def _is_end(words: Words, position: Scalar, length: Scalar) -> bool:
    return (position + 7) >> 3 == length and not _peek(words, position)


@exact
def read_codes(padded: bytes, length: int, floor: int, codes: Codes) -> Scalar:
    """Return the largest magnitude, which the caller must check against 16 bits, or BROKEN."""
    words, block, position, mode = as_words(padded), _new_block(), np.int64(0), np.int64(0)
    largest = np.uint32(0)
    for start in range(0, len(codes), BLOCK):
        some = codes[start : start + BLOCK]
        position, mode = _read_block(words, position, 8 * length, block, len(some), mode)
        if position == BROKEN:
            return BROKEN
        for j in range(len(some)):
            largest = max(largest, block[j])
            size = floor + ((block[j] + (floor == 0)) >> 1)
            some[j] = -size if block[j] & 1 else size
    peak = floor + ((np.int64(largest) + (floor == 0)) >> 1)
    return peak if _is_end(words, position, length) else BROKEN


@exact
def read_indices(padded: bytes, length: int, indices: Indices) -> int:
    """Return the last index, or one that is past 32 bits, or BROKEN."""
    words, block, position, mode = as_words(padded), _new_block(), np.int64(0), np.int64(0)
    index = -1
    for start in range(0, len(indices), BLOCK):
        some = indices[start : start + BLOCK]
        position, mode = _read_block(words, position, 8 * length, block, len(some), mode)
        if position == BROKEN:
            return BROKEN
        for j in range(len(some)):
            index = min(index + 1 + block[j], 1 << 32)
            some[j] = index
    return index if _is_end(words, position, length) else BROKEN
