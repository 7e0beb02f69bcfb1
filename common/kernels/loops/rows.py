"""One round of Top-K or dense messages for many senders, with no Python between them."""

import numpy as np
from numpy.typing import NDArray

from ef21.common.kernels.loops import rice
from ef21.common.kernels.loops.elementwise import add_sparse, advance, peak_magnitude
from ef21.common.kernels.loops.jit import INFINITE, Codes, Floats, Indices, exact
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
    symbols: rice.Symbols,
) -> bool:
    """Send each row's k largest entries, or with k = 0 all of them at `indices` = 0, 1, ...

    `costs` gets the entries, value bytes and index bytes of each. Return whether all was finite.
    """
    # Plain constants would have numba compile each callee again, for those literals.
    zero, one = np.int64(0), np.int64(1)
    for row in range(len(targets)):
        target, estimate = targets[row], estimates[row]
        if k:
            _, count = scan(
                target, estimate, tile[:0], 0.0, zero, k, one, zero, tile, indices, values
            )  # type: ignore[arg-type]
            if count > k:
                keep_largest(indices, values, count, k)
                count = k
        else:
            count = len(target)
            advance(values[:count], target, estimate, tile[:0], 0.0, zero)  # type: ignore[arg-type]
        if peak_magnitude(values[:count]) >= INFINITE:
            return False
        shrunk, sign = (estimate, 1.0) if len(estimate) else (target, -1.0)
        if bits == 32:
            add_sparse(shrunk, indices, values[:count], 1.0, sign)
            add_sparse(total, indices, values[:count], 1.0, np.float64(weights[row]))
            costs[1, row] = 4 * count
        else:
            step = quantize(values[:count], bits, codes)
            if np.isnan(step):
                return False
            if step == 0:
                continue
            if k:
                count = drop_zeros(indices, codes[:count])
            add_sparse(shrunk, indices, codes[:count], step, sign)
            add_sparse(total, indices, codes[:count], step, np.float64(weights[row]))
            rice.fold_codes(codes[:count], symbols)
            costs[1, row] = rice.measure(symbols[:count])
        costs[0, row] = count
        if k and count:
            rice.fold_indices(indices[:count], symbols)
            costs[2, row] = rice.measure(symbols[:count])
    return True
