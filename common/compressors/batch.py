"""`Compressor.send_rows` for Top-K and dense messages, in one compiled loop."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Residual, RowCosts
from ef21.common.kernels.loops import rice, rows, selection


def send_rows(
    residual: Residual, k: int | None, bits: int, weights: NDArray[np.float32], total: Tensor
) -> RowCosts | None:
    """Send each row's k largest entries, or all of them."""
    target, estimate = residual.target, residual.estimate
    count, size = target.shape
    vectors = [target] if estimate is None else [target, estimate]
    if not all(vector.is_cpu and vector.is_contiguous() for vector in (*vectors, total)):
        return None
    if (vectors[-1].shape, total.shape, weights.shape) != (target.shape, (size,), (count,)):
        raise ValueError("the sizes of the rows, their weights and their total do not match")
    toolkit.update_momentum(residual)
    tile, indices, values = selection.scratch(k or size, size)
    costs = np.zeros((3, count), np.int64)
    finite = rows.send(
        target.numpy(),
        np.empty((count, 0), np.float32) if estimate is None else estimate.numpy(),
        k or 0,
        bits,
        np.ascontiguousarray(weights, np.float32),
        total.numpy(),
        costs,
        tile,
        indices,
        values,
        np.empty(len(values), np.int16),
        rice.NO_STREAM,
    )
    if not finite:
        toolkit.diverged()
    return RowCosts(*costs)
