"""One round of Top-K or dense messages for many senders, with no Python between them."""

import numpy as np
from numpy.typing import NDArray

from ef21.common.kernels.loops import rice
from ef21.common.kernels.loops.elementwise import add_dense, add_sparse, advance, peak_magnitude
from ef21.common.kernels.loops.jit import INFINITE, Codes, Floats, Indices, Scalar, exact
from ef21.common.kernels.loops.quantizer import drop_zeros, quantize
from ef21.common.kernels.loops.selection import keep_largest, scan


@exact
def send(
    targets: Floats,
    estimates: Floats,
    k: int,
    bits: int,
    weights: Floats,
    total: Floats,
    costs: NDArray[np.int64],
    tile: Floats,
    indices: Indices,
    values: Floats,
    codes: Codes,
    no_stream: rice.Stream,
) -> bool:
    """Send each row's k largest entries, or with k = 0 all of them.

    `costs` gets the entries, value bytes and index bytes of each. Return whether all was finite.
    """
    # Plain constants would have numba compile each callee again, for those literals.
    zero: Scalar = np.int64(0)
    one: Scalar = np.int64(1)
    for row in range(len(targets)):
        target, estimate, done = targets[row], estimates[row], tile[:0]
        if k:
            _, count = scan(target, estimate, done, 0.0, zero, k, one, zero, tile, indices, values)
            if count > k:
                keep_largest(indices, values, count, k)
                count = k
        else:
            count = len(target)
            advance(values[:count], target, estimate, done, 0.0, zero)
        if bits == 32:
            step = 1.0 if peak_magnitude(values[:count]) < INFINITE else np.nan
            costs[1, row] = 4 * count
        else:
            step = quantize(values[:count], bits, codes)
            count = drop_zeros(indices, codes[:count]) if k else count * (step != 0)
            for j in range(count):
                values[j] = codes[j]
            costs[1, row] = rice.write_codes(codes[:count], no_stream)[1]
        if np.isnan(step):
            return False
        weight = np.float64(weights[row])
        shrunk, sign = (estimate, 1.0) if len(estimate) else (target, -1.0)
        if k and count:
            add_sparse(shrunk, indices, values[:count], step, sign)
            add_sparse(total, indices, values[:count], step, weight)
            costs[2, row] = rice.write_indices(indices[:count], no_stream)
        else:
            add_dense(shrunk, values[:count], step, sign)
            add_dense(total, values[:count], step, weight)
        costs[0, row] = count
    return True
