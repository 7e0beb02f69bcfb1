"""The kernels' arithmetic in plain NumPy, to hold every backend against."""

import numpy as np
import torch

from ef21.common.payload import Dense, Factors

F = np.float32


def on(device, array):
    return None if array is None else torch.tensor(array, device=device)


def same_bits(found, expected):
    found = found.numpy(force=True) if isinstance(found, torch.Tensor) else found
    assert found.dtype == expected.dtype == F
    np.testing.assert_array_equal(found.view(np.int32), expected.view(np.int32))


def added(vector, payload, weight=1.0):
    """vector.proto's definition of adding a payload."""
    vector = vector.copy()
    for part in payload:
        codes = part.values.codes.astype(F)
        if isinstance(part, Factors):
            left, right = np.split(codes, [part.rank * part.rows])
            codes = np.zeros(part.rows * part.columns, F)
            for a, b in zip(np.split(left, part.rank), np.split(right, part.rank), strict=True):
                codes = codes + np.outer(a, b).ravel()
        places = np.arange(len(codes)) if isinstance(part, Dense | Factors) else part.indices
        vector[part.offset + places] += codes * F(part.values.scale) * F(weight)
    return vector


def expanded(payload, size):
    return added(np.zeros(size, F), payload)


def averaged(old, new, keep, take):
    mixed = F(keep) * old + F(take) * new
    return np.where(np.abs(mixed) < F(2.0**-110), F(0), mixed)


def blended(old, new, eta):
    return averaged(old, new, F(1) - F(eta), eta)
