"""The block-adaptive Rice code that vector.proto defines, for index gaps and value codes alike."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ef21.common.kernels.loops.jit import (
    Codes,
    Indices,
    Scalar,
    as_words,
    exact,
    inlined,
    leading_zeros,
    trailing_zeros,
)

Symbols: TypeAlias = NDArray[np.uint32]
Words: TypeAlias = NDArray[np.uint64]

BLOCK = 64
MAX_SYMBOL_BITS = 34
"""No block costs more than this for each symbol, plus one header."""
SPARE_WORDS = 2
"""Zero words that must follow a stream, since bits are moved a word at a time."""
BROKEN = -1

_MODE_BITS = 6
_UNARY = 32
"""A mode is the width of the low parts, plus this flag if high parts follow in unary."""
_NEVER = 1 << 60


@exact
def fold_indices(indices: Indices, symbols: Symbols) -> None:
    symbols[0] = indices[0]
    for j in range(len(indices) - 1):
        symbols[j + 1] = indices[j + 1] - indices[j] - 1


@inlined
def _unfold_indices(symbols: Symbols) -> int:
    index = -1
    for j in range(len(symbols)):
        index = min(index + 1 + symbols[j], 1 << 32)
        symbols[j] = index
    return index


@exact
def fold_codes(codes: Codes, symbols: Symbols) -> Scalar:
    """Number the codes by magnitude from the least one, and return that floor."""
    floor = np.int32(1 << 15)
    for j in range(len(codes)):
        floor = min(floor, np.int32(abs(np.int32(codes[j]))))
    for j in range(len(codes)):
        excess, negative = abs(np.int32(codes[j])) - floor, codes[j] < 0
        symbols[j] = 2 * excess + negative if floor else 2 * excess - negative
    return floor


@inlined
def _unfold_codes(symbols: Symbols, floor: int, codes: Codes) -> Scalar:
    largest = np.uint32(0)
    for j in range(len(symbols)):
        largest = max(largest, symbols[j])
        size = floor + ((symbols[j] + (floor == 0)) >> 1)
        codes[j] = -size if symbols[j] & 1 else size
    return floor + ((np.int64(largest) + (floor == 0)) >> 1)


@inlined
def _bit_length(value: Scalar) -> Scalar:
    return 64 - leading_zeros(np.uint64(value))


@inlined
def _cost(block: Symbols, mode: Scalar) -> Scalar:
    width, high = mode & (_UNARY - 1), 0
    for j in range(len(block)):
        high += np.int64(block[j]) >> width
    if mode & _UNARY:
        return len(block) * (width + 1) + high
    return _NEVER if high else len(block) * width


@inlined
def _choose_mode(block: Symbols, previous: Scalar) -> tuple[Scalar, Scalar]:
    """The cheapest mode and its bits, header included."""
    total, union = np.int64(0), np.int64(0)
    for j in range(len(block)):
        total += np.int64(block[j])
        union |= np.int64(block[j])
    best, least = previous, _cost(block, previous)
    width = _bit_length(union)
    if width < _UNARY and len(block) * width + _MODE_BITS < least:
        best, least = width, len(block) * width + _MODE_BITS
    # The best Rice parameter is within one of log2 of the mean.
    centre = min(_bit_length(total // len(block)), _UNARY - 1)
    for mode in range(_UNARY + max(centre - 2, 0), _UNARY + centre + 1):
        cost = _cost(block, mode) + _MODE_BITS
        if cost < least:
            best, least = mode, cost
    return best, least + 1


@exact
def measure(symbols: Symbols) -> int:
    """The bytes that `write` would fill."""
    mode, bits = 0, 0
    for start in range(0, len(symbols), BLOCK):
        mode, cost = _choose_mode(symbols[start : start + BLOCK], mode)
        bits += cost
    return (bits + 7) >> 3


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


@exact
def write(symbols: Symbols, stream: NDArray[np.uint8]) -> int:
    """Code the symbols into a zeroed stream of whole words, and return the bytes filled."""
    words = as_words(stream)
    previous, position = 0, 0
    for start in range(0, len(symbols), BLOCK):
        block = symbols[start : start + BLOCK]
        mode, _ = _choose_mode(block, previous)
        if mode != previous:
            _put(words, position, 1 | mode << 1)
            position += _MODE_BITS
        previous, position, width = mode, position + 1, mode & (_UNARY - 1)
        # Bits gather in a register and reach memory about once a word.
        pending, filled = 0, 0
        for j in range(len(block) if width else 0):
            if filled + width > 63:
                _put(words, position, pending)
                position, pending, filled = position + filled, 0, 0
            pending |= (np.int64(block[j]) & ((1 << width) - 1)) << filled
            filled += width
        for j in range(len(block) if mode & _UNARY else 0):
            filled += np.int64(block[j]) >> width
            if filled > 62:
                _put(words, position, pending)
                position, pending, filled = position + filled, 0, 0
            pending |= 1 << filled
            filled += 1
        _put(words, position, pending)
        position += filled
    return (position + 7) >> 3


@inlined
def _read(padded: bytes, length: int, symbols: Symbols) -> bool:
    """Decode `length` bytes. Return whether they hold just these symbols and zero padding."""
    words = as_words(padded)
    mode, position, end = 0, 0, 8 * length
    for start in range(0, len(symbols), BLOCK):
        block = symbols[start : start + BLOCK]
        header = np.int64(_peek(words, position))
        if header & 1:
            mode = header >> 1 & 63  # type: ignore[assignment]
            position += _MODE_BITS
        position, width = position + 1, mode & (_UNARY - 1)
        if position + width * len(block) > end:
            return False
        for j in range(len(block)):
            block[j] = _peek(words, position + j * width) & np.uint64((1 << width) - 1)
        position += width * len(block)
        base, ones, union = position, _peek(words, position), 0
        for j in range(len(block) if mode & _UNARY else 0):
            while not ones:
                base += 64
                if base >= end:
                    return False
                ones = _peek(words, base)
            stop = base + trailing_zeros(ones)
            ones &= ones - np.uint64(1)
            union |= stop - position
            block[j] |= (stop - position) << width
            position = stop + 1
        if union >> (32 - width):
            return False
    return (position + 7) >> 3 == length and not _peek(words, position)


@exact
def read_codes(padded: bytes, length: int, floor: int, symbols: Symbols, codes: Codes) -> Scalar:
    """Return the largest magnitude, which the caller must check against 16 bits, or BROKEN."""
    return _unfold_codes(symbols, floor, codes) if _read(padded, length, symbols) else BROKEN


@exact
def read_indices(padded: bytes, length: int, indices: Indices) -> int:
    """Return the last index, or one that is past 32 bits, or BROKEN."""
    return _unfold_indices(indices) if _read(padded, length, indices) else BROKEN
