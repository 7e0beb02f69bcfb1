"""Trying a device's kernels against the CPU's, before a model is trusted to them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ef21.common.kernels.backend import Backend, Matrix, Residual, Span
from ef21.common.kernels.cpu import Cpu
from ef21.common.payload import Dense, Factors, Sparse, Values

_ROWS, _COLUMNS, _RANK = 75, 133, 5
_SIZE = _ROWS * _COLUMNS
_PRODUCT_TOLERANCE = 0.02
"""Products only choose a message, so a user may have them computed in TF32 or bfloat16."""


def proven(backend: Backend, device: torch.device) -> Backend:
    """Return the backend, or raise `ArithmeticError` if it computes something else."""
    expected, found = _round(Cpu(), torch.device("cpu")), _round(backend, device)
    if not torch.equal(found[0].cpu(), expected[0]):
        raise ArithmeticError("its sums and steps differ from the CPU's")
    if not np.allclose(found[1], expected[1], rtol=0, atol=_PRODUCT_TOLERANCE * expected[1].max()):
        raise ArithmeticError("its matrix products differ from the CPU's")
    return backend


def _round(backend: Backend, device: torch.device) -> tuple[Tensor, NDArray[np.float32]]:
    """Use every kernel of a round. Return what must have the same bits, and the products."""
    random = np.random.default_rng(0)
    vectors = torch.from_numpy(random.random((3, _SIZE), np.float32)).to(device)
    x, estimate, moment = vectors
    residual = Residual(x, estimate, [moment], 0.1)

    left, right = (random.random((_RANK, side), np.float32) - 0.5 for side in (_ROWS, _COLUMNS))
    forward = Matrix(Span(0, _SIZE), left.copy(), right)
    backward = Matrix(Span(0, _SIZE), left, right.copy())
    backend.multiply(residual, [forward])
    backend.multiply_transposed(Residual(x, estimate), [backward])

    indices, values, _ = backend.select(residual, 3000, 1)
    (numbers,) = backend.read(residual, [Span(0, _SIZE)])
    floats = np.concatenate([left.ravel(), right.ravel()])
    parts = (
        Sparse(0, indices, Values(values)),
        Dense(0, Values(numbers)),
        Factors(0, _ROWS, _COLUMNS, Values(floats)),
        Factors(0, _ROWS, _COLUMNS, Values((15 * floats).astype(np.int16), 2.0**-7)),
    )
    backend.add(estimate, [(0.3, parts)])
    backend.adam(x, estimate, estimate, moment, 0.3, 0.9, 0.7, 1.1, 1e-8)
    backend.descend(x, estimate, 0.3, 0.9)
    backend.fade(estimate, 0.03)
    return vectors, np.concatenate([forward.left.ravel(), backward.right.ravel()])
