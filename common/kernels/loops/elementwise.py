"""Passes over whole vectors: the momentum update, the step rules and sums."""

import numpy as np
from numpy.typing import NDArray

from ef21.common.kernels.backend import NEGLIGIBLE, NEGLIGIBLE_ROOT
from ef21.common.kernels.loops.jit import (
    AnyCodes,
    Floats,
    Indices,
    Scalar,
    exact,
    flat,
    inlined,
    magnitude,
    reordered,
)


@inlined
def _average(old: Scalar, new: Scalar, keep: Scalar, take: Scalar) -> Scalar:
    mixed = keep * old + take * new
    return np.float32(0) if abs(mixed) < np.float32(NEGLIGIBLE) else mixed


@inlined
def _flushed_root(slope: Scalar) -> Scalar:
    return np.float32(0) if abs(slope) < np.float32(NEGLIGIBLE_ROOT) else slope


@inlined
def _faded(value: Scalar, share: float) -> Scalar:
    return _average(value, np.float32(0), np.float32(1) - np.float32(share), np.float32(0))


@inlined
def copy(source: AnyCodes, line: Floats) -> None:
    for j in range(len(source)):
        line[j] = source[j]


@inlined
def clear(line: Floats) -> None:
    for j in range(len(line)):
        line[j] = 0


@exact
def blend_rows(
    target: Floats,
    target_stride: int,
    gradient: Floats,
    gradient_stride: int,
    rows: int,
    size: int,
    eta: float,
) -> None:
    take = np.float32(eta)
    keep = np.float32(1) - take
    for row in range(rows):
        old, new = target[row * target_stride :], gradient[row * gradient_stride :]
        for j in range(size):
            old[j] = _average(old[j], new[j], keep, take)


@exact
def fade(vector: Floats, share: float) -> None:
    entries = flat(vector)
    for j in range(len(entries)):
        entries[j] = _faded(entries[j], share)


@inlined
def advance(
    out: Floats, target: Floats, estimate: Floats, gradient: Floats, eta: float, start: Scalar
) -> None:
    """Update the momentum, and fill `out` with target − estimate from `start` on."""
    target, estimate, gradient = target[start:], estimate[start:], gradient[start:]
    take = np.float32(eta)
    keep = np.float32(1) - take
    # The compiler makes one vectorized loop of each combination of the two conditions.
    for j in range(len(out)):
        value = target[j]
        if len(gradient):
            value = target[j] = _average(value, gradient[j], keep, take)
        out[j] = value - estimate[j] if len(estimate) else value


@exact
def evaluate(out: Floats, target: Floats, estimate: Floats, gradient: Floats, eta: float) -> None:
    advance(out, target, estimate, gradient, eta, np.int64(0))


@exact
def peak_magnitude(values: Floats) -> Scalar:
    peak: Scalar = np.int32(0)
    for j in range(len(values)):
        peak = max(peak, magnitude(values[j]))
    return peak


@reordered
def sum_squares(values: Floats) -> Scalar:
    total = np.float64(0)
    for j in range(len(values)):
        total += np.float64(values[j]) * np.float64(values[j])
    return total


@exact
def add_squares(lanes: NDArray[np.float64], target: Floats, estimate: Floats) -> None:
    """Sum (target − estimate)² in a fixed order that still vectorizes."""
    for start in range(0, len(target), len(lanes)):
        first, second = target[start : start + len(lanes)], estimate[start:]
        for j in range(len(first)):
            value = np.float64(first[j] - second[j] if len(second) else first[j])
            lanes[j] += value * value


@exact
def add_dense(vector: Floats, codes: AnyCodes, scale: float, weight: float) -> None:
    for j in range(len(codes)):
        vector[j] += np.float32(codes[j]) * np.float32(scale) * np.float32(weight)


@exact
def add_sparse(
    vector: Floats, indices: Indices, codes: AnyCodes, scale: float, weight: float
) -> bool:
    """Return whether every index was in range."""
    for j in range(len(codes)):
        if indices[j] >= len(vector):
            return False
        vector[indices[j]] += np.float32(codes[j]) * np.float32(scale) * np.float32(weight)
    return True


@exact
def descend(x: Floats, direction: Floats, rate: float, keep: float) -> None:
    for j in range(len(x)):
        x[j] = np.float32(keep) * x[j] - np.float32(rate) * direction[j]


@exact
def adam(
    x: Floats,
    estimate: Floats,
    gradient: Floats,
    second_moment: Floats,
    rate: float,
    keep: float,
    beta: float,
    correction: float,
    epsilon: float,
) -> None:
    take = np.float32(1) - np.float32(beta)
    for j in range(len(x)):
        slope, own = _flushed_root(estimate[j]), _flushed_root(gradient[j])
        moment = _average(second_moment[j], own * own, np.float32(beta), take)
        second_moment[j] = moment
        spread = np.sqrt(moment * np.float32(correction)) + np.float32(epsilon)
        x[j] = np.float32(keep) * x[j] - np.float32(rate) * (slope / spread)
