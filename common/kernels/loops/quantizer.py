"""The one uniform quantizer. It rounds to nearest and never clips."""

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
def quantize(values: Floats, bits: int, codes: AnyCodes) -> float:
    """Fill `codes` and return their step: 0 if all codes are zero, NaN if a value is not finite.

    At 4 bits the step follows the RMS, so that an outlier cannot round the bulk to zero. The
    outlier gets a larger code instead, which entropy coding makes cheap. At 32 bits the codes are
    float32, and a copy.
    """
    largest = np.int32(0)
    for j in range(len(values)):
        largest = max(largest, magnitude(values[j]))
    peak = np.float64(np.int32(largest).view(np.float32))
    if not peak < _LARGEST_PEAK:
        return np.nan
    if bits == 32:
        for j in range(len(values)):
            codes[j] = values[j]
        return 1.0 if peak else 0.0
    step = peak / (32767 if bits == 16 else 127)
    if bits == 4 and peak > 0:
        step = max(step, min(peak / 7, 0.64 * np.sqrt(dot(values, values) / len(values))))
    rounded = np.float32(max(step, NEGLIGIBLE))
    for j in range(len(values)):
        codes[j] = np.int32(np.rint(values[j] / rounded))
    return float(rounded) if peak > rounded / 2 else 0.0


@exact
def drop_zeros(indices: Indices, codes: Codes) -> int:
    """Move the entries with nonzero codes to the front, and count them."""
    kept = np.uint64(0)
    for j in range(len(codes)):
        code = codes[j]
        indices[kept], codes[kept] = indices[j], code
        kept += np.uint64(code != 0)
    return np.int64(kept)  # type: ignore[return-value]
