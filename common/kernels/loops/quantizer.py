"""The one uniform quantizer, which rounds to nearest and never clips, and plain signs."""

import numpy as np

from ef21.common.kernels.backend import NEGLIGIBLE
from ef21.common.kernels.loops.jit import (
    AnyCodes,
    Codes,
    Floats,
    Indices,
    exact,
    magnitude,
    reordered,
)

_LARGEST_PEAK = 2.0**127


@reordered
def dot(first: Floats, second: Floats) -> float:
    """In float64, where no product of two float32 numbers overflows or vanishes."""
    total = 0.0
    for j in range(len(first)):
        total += np.float64(first[j]) * np.float64(second[j])
    return total


@exact
def choose_step(peak: float, mean_square: float, bits: int) -> float:
    """The step for numbers of that peak: 0 if all codes would be zero, NaN if it is not finite.

    At 2 and 4 bits the step follows the RMS, so that an outlier cannot round the bulk to zero. The
    outlier gets a larger code instead, which entropy coding makes cheap.
    """
    if not peak < _LARGEST_PEAK:
        return np.nan
    if bits == 32:
        return 1.0 if peak else 0.0
    step = peak / (32767 if bits == 16 else 127)
    if bits == 4:
        step = max(step, min(peak / 7, 0.64 * np.sqrt(mean_square)))
    elif bits == 2:
        step = max(step, np.sqrt(mean_square))
    rounded = np.float64(np.float32(max(step, NEGLIGIBLE)))
    return rounded if peak > rounded / 2 else 0.0


@exact
def quantize(values: Floats, bits: int, codes: AnyCodes) -> float:
    """Fill `codes` and return their step. At 32 bits the codes are float32, and a copy."""
    largest = np.int32(0)
    for j in range(len(values)):
        largest = max(largest, magnitude(values[j]))
    peak = np.float64(np.int32(largest).view(np.float32))
    mean_square = dot(values, values) / len(values) if bits <= 4 and largest else 0.0
    step = choose_step(peak, mean_square, bits)
    if bits == 32:
        for j in range(len(values)):
            codes[j] = values[j]
    elif step > 0:
        for j in range(len(values)):
            codes[j] = np.int32(np.rint(values[j] / np.float32(step)))
    else:
        codes[: len(values)] = 0
    return step


@reordered
def take_signs(target: Floats, estimate: Floats, codes: Codes) -> float:
    """Fill `codes` with the signs of target − estimate, and return its mean magnitude."""
    total = 0.0
    for j in range(len(codes)):
        value = target[j] - estimate[j] if len(estimate) else target[j]
        codes[j] = -1 if value < 0 else 1
        total += np.float64(abs(value))
    return total / len(codes)


@exact
def drop_zeros(indices: Indices, codes: Codes) -> int:
    """Move the entries with nonzero codes to the front, and count them."""
    kept = np.uint64(0)
    for j in range(len(codes)):
        code = codes[j]
        indices[kept], codes[kept] = indices[j], code
        kept += np.uint64(code != 0)
    return np.int64(kept)  # type: ignore[return-value]
