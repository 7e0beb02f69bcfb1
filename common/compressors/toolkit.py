"""The steps that compressors share, public so that a plugin can be a few lines long."""

import math
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ef21.common import kernels
from ef21.common.errors import Diverged
from ef21.common.kernels.backend import Residual
from ef21.common.kernels.loops import elementwise, quantizer
from ef21.common.kernels.loops.jit import INFINITE
from ef21.common.payload import Dense, Payload, Sparse, Values


def diverged() -> NoReturn:
    raise Diverged("training diverged: an update holds infinity or NaN; try a smaller step size")


def require_finite(numbers: NDArray[np.float32]) -> None:
    if elementwise.peak_magnitude(numbers) >= INFINITE:
        diverged()


def update_momentum(residual: Residual) -> None:
    """Perform the momentum update, if it is still owed."""
    if residual.gradient is not None:
        kernels.blend(residual.target, residual.gradient, residual.eta)
        residual.gradient = None


def evaluate(residual: Residual) -> Tensor:
    """target − estimate as a new tensor, after the momentum update."""
    update_momentum(residual)
    target, estimate = residual.target, residual.estimate
    difference = target.clone() if estimate is None else target - estimate
    if not kernels.all_finite([difference]):
        diverged()
    return difference


def quantize(numbers: Tensor | NDArray[Any], bits: int) -> Values:
    """Round to `bits` = 2, 4, 8 or 16 on one uniform scale, or keep float32 at 32."""
    floats = np.asarray(_on_host(numbers), np.float32).ravel()
    if bits == 32:
        require_finite(floats)
        return Values(floats)
    codes = np.empty(len(floats), np.int16)
    step = quantizer.quantize(floats, bits, codes)
    if math.isnan(step):
        diverged()
    return Values(codes, step)


def dense_payload(numbers: Tensor | NDArray[Any], bits: int, offset: int = 0) -> Payload:
    return as_dense(quantize(numbers, bits), offset)


def as_dense(values: Values, offset: int) -> Payload:
    """`dense_payload` for numbers that are quantized already."""
    if not math.isfinite(values.scale):
        diverged()
    return (Dense(offset, values),) if values.scale and len(values.codes) else ()


def sparse_payload(
    indices: Tensor | NDArray[Any], numbers: Tensor | NDArray[Any], bits: int, offset: int = 0
) -> Payload:
    """`numbers` at distinct `indices`, given in any order. Zeros are left out."""
    places, floats = _on_host(indices), _on_host(numbers)
    if places.ndim != 1 or places.shape != floats.shape:
        raise ValueError("a sparse vector needs one number for each index, in one dimension")
    order = np.flatnonzero(floats)
    order = order[places[order].argsort(kind="stable")]
    places = places[order]
    if len(places) and (places[0] < 0 or (places[1:] == places[:-1]).any()):
        raise ValueError("a sparse vector's indices must be distinct and not negative")
    return sorted_sparse(places.astype(np.uint32), floats[order], bits, offset)


def sorted_sparse(
    indices: NDArray[np.uint32], numbers: NDArray[np.float32], bits: int, offset: int = 0
) -> Payload:
    """`sparse_payload` for increasing indices and nonzero numbers. It takes over both arrays."""
    values = quantize(numbers, bits)
    if bits != 32:
        count = quantizer.drop_zeros(indices, values.codes)
        indices, values = indices[:count], Values(values.codes[:count], values.scale)
    return (Sparse(offset, indices, values),) if len(indices) else ()


def deliver(residual: Residual, payload: Payload, *, measure: bool = False) -> float | None:
    """Add a message c to the estimate or, where there is none, subtract it from the target.

    With `measure`, return the compression error ‖c − z‖² / ‖z‖² of the residual z that was
    compressed. That reads the vectors twice more, so ask every few dozen rounds.
    """
    target, estimate = residual.target, residual.estimate
    before = kernels.squared_distance(target, estimate) if measure else None
    if estimate is None:
        kernels.add(target, payload, -1.0)
    else:
        kernels.add(estimate, payload)
    return kernels.squared_distance(target, estimate) / before if before else before


def _on_host(numbers: Tensor | NDArray[Any]) -> NDArray[Any]:
    return numbers if isinstance(numbers, np.ndarray) else numbers.numpy(force=True)
