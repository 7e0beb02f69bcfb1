"""Exact Top-K on a GPU, in order of index and with no sort. `Cuda.select` runs these in turn.

The one pass over the model only marks the entries that reach a threshold, with a bit each. All the
rest works on those candidates: a radix search finds the k-th largest magnitude a byte at a time,
and the winners are then moved together. Counts stay on the device, so the host waits only once.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

from ef21.common.kernels.triton_kernels import advance, places_of

WORD = 32
DIGITS = 4
BINS = 256

_WORD, _DIGITS, _BINS = tl.constexpr(WORD), tl.constexpr(DIGITS), tl.constexpr(BINS)


@triton.jit
def _magnitude(value):
    return value.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _count_ones(word):
    pairs = (word & 0x55555555) + (word >> 1 & 0x55555555)
    nibbles = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return ((nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit(do_not_specialize=["offset", "threshold", "first"])
def mark(
    target,
    estimate,
    gradient,
    keep,
    take,
    size,
    offset,
    threshold,
    first,
    marks,
    counts,
    origins,
    block: tl.constexpr,
):
    """Update the momentum of a span at `offset`, whose blocks are numbered from `first`."""
    places = places_of(tl.program_id(0), block)
    value = advance(target, estimate, gradient, keep, take, places, places < size)
    found = (_magnitude(value) >= threshold).to(tl.int32)
    bits = tl.reshape(found, (block // _WORD, _WORD)) << tl.arange(0, _WORD)[None, :]
    number = first + tl.program_id(0)
    tl.store(marks + places_of(number, block // _WORD), tl.sum(bits, 1))
    tl.store(counts + number, tl.sum(found).to(tl.int64))
    tl.store(origins + number, offset + tl.program_id(0).to(tl.int64) * block)


@triton.jit(do_not_specialize=["room"])
def collect(target, estimate, marks, ends, origins, indices, values, room, block: tl.constexpr):
    """List the marked entries, as far as there is `room`. `ends` is the running sum of counts."""
    number = tl.program_id(0)
    words = tl.load(marks + places_of(number, block // _WORD))
    sizes = _count_ones(words)
    slots = tl.load(ends + number) - tl.sum(sizes) + tl.cumsum(sizes, 0) - sizes
    starts = tl.load(origins + number) + tl.arange(0, block // _WORD) * _WORD
    for _ in range(tl.max(sizes)):
        lowest = words & -words
        places, live = starts + _count_ones(lowest - 1), (words != 0) & (slots < room)
        tl.store(values + slots, advance(target, estimate, None, 0.0, 0.0, places, live), live)
        tl.store(indices + slots, places.to(tl.int32), live)
        words ^= lowest
        slots += 1


@triton.jit
def _candidates(values, total, room, block: tl.constexpr):
    """This program's places and values. Past the last candidate, the values are zero."""
    places = places_of(tl.program_id(0), block)
    return places, tl.load(values + places, places < tl.minimum(tl.load(total), room), other=0.0)


@triton.jit
def _cutoff(histograms, k, digits: tl.constexpr):
    """The first digits of the k-th largest magnitude, and its rank among those that share them.

    With fewer than k candidates, the digits are zeros.
    """
    prefix, rank, bins = k * 0, k, tl.arange(0, _BINS)
    for known in tl.static_range(digits):
        counts = tl.load(histograms + known * _BINS + bins)
        above = tl.sum(counts) - tl.cumsum(counts, 0)
        digit = tl.max(tl.where(above + counts >= rank, bins, 0))
        rank -= tl.sum(tl.where(bins > digit, counts, 0))
        prefix = prefix * _BINS + digit
    return prefix, rank


@triton.jit(do_not_specialize=["room", "k"])
def count_digits(values, total, room, histograms, k, known: tl.constexpr, block: tl.constexpr):
    """Count the next digit of the candidates that share the cutoff's `known` ones."""
    if tl.program_id(0).to(tl.int64) * block < tl.load(total):
        _, value = _candidates(values, total, room, block)
        prefix, _rank = _cutoff(histograms, k, known)
        leading = _magnitude(value) >> (8 * (_DIGITS - 1 - known))
        # Bin 0 takes all the others. It is chosen only when no higher one is, so needs no count.
        counts = tl.histogram(tl.where(leading // _BINS == prefix, leading % _BINS, 0), _BINS)
        bins = tl.arange(0, _BINS)
        wanted = (bins > 0) & (counts > 0)
        tl.atomic_add(histograms + known * _BINS + bins, counts, wanted, sem="relaxed")


@triton.jit
def _standing(value, cutoff):
    """1 for a value above the cutoff, and 2³² for one that ties, so that one sum counts both."""
    tied = (_magnitude(value) == cutoff) & (cutoff > 0)
    return (_magnitude(value) > cutoff).to(tl.int64) + (tied.to(tl.int64) << 32)


@triton.jit(do_not_specialize=["room", "k"])
def tally(values, total, room, histograms, k, tallies, block: tl.constexpr):
    _, value = _candidates(values, total, room, block)
    cutoff, _ties = _cutoff(histograms, k, _DIGITS)
    tl.store(tallies + tl.program_id(0), tl.sum(_standing(value, cutoff)))


@triton.jit(do_not_specialize=["room", "k"])
def emit(values, total, room, histograms, k, ends, indices, winners, outcome, block: tl.constexpr):
    """Fill `winners` with k indices and then k values' bits, and `outcome` with total and cutoff.

    `ends` is the running sum of the tallies.
    """
    if tl.program_id(0).to(tl.int64) * block <= tl.load(total):
        places, value = _candidates(values, total, room, block)
        cutoff, ties = _cutoff(histograms, k, _DIGITS)
        standing = _standing(value, cutoff)
        start = tl.load(ends + tl.program_id(0)) - tl.sum(standing)
        before = start + tl.cumsum(standing, 0) - standing
        earlier_ties = before >> 32
        wins = (standing == 1) | ((standing > 1) & (earlier_ties < ties))
        slots = before - (earlier_ties << 32) + tl.minimum(earlier_ties, ties)
        tl.store(winners + slots, tl.load(indices + places, wins), wins)
        tl.store(winners + k + slots, value.to(tl.int32, bitcast=True), wins)
        if tl.program_id(0) == 0:
            tl.store(outcome, tl.load(total))
            tl.store(outcome + 1, cutoff.to(tl.int64))
