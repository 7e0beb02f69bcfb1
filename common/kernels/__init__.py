"""Arithmetic on flat float32 vectors, on whichever device holds them.

`add`, `advance`, `descend`, `adam`, `blend` and `fade` give the same bits on every CPU and GPU, at
any number of threads. Their scalars are rounded to float32 first, and each operation is then
correctly rounded, in the order written.
"""

import math
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from ef21.common.errors import InputError
from ef21.common.kernels.backend import Advance, Backend, Residual
from ef21.common.kernels.cpu import Cpu
from ef21.common.kernels.portable import Portable
from ef21.common.kernels.self_check import proven
from ef21.common.layout import Gradient
from ef21.common.payload import Payload, Terms

_CPU = Cpu()


@cache
def _accelerator(device: torch.device) -> Backend:
    if device.type == "cuda" and find_spec("triton") is not None:
        try:
            from ef21.common.kernels.cuda import Cuda

            return proven(Cuda(), device)
        except Exception as error:  # Triton needs a C compiler and a recent GPU, among much else.
            message = f"Triton's kernels fail on {device}; using torch's: {error}"
            warnings.warn(message, stacklevel=2)
    try:
        return proven(Portable(), device)
    except (ArithmeticError, RuntimeError, TypeError) as error:
        raise InputError(
            f"{device} cannot keep the same weights as the other machines: {error}. "
            "Move the model to the CPU"
        ) from None


def backend_for(tensor: Tensor) -> Backend:
    return _CPU if tensor.is_cpu else _accelerator(tensor.device)


def add(vector: Tensor, payload: Payload, weight: float = 1.0) -> None:
    """vector += (code·scale)·weight, part by part."""
    backend_for(vector).add(vector, ((weight, payload),))


def add_terms(vector: Tensor, terms: Terms) -> None:
    """`add` for each in turn."""
    backend_for(vector).add(vector, terms)


def advance(x: Tensor, estimate: Tensor, second_moment: Tensor | None, change: Advance) -> None:
    """Add a broadcast to the estimate, move x, and fade the estimate."""
    backend_for(x).advance(x, estimate, second_moment, change)


def descend(x: Tensor, direction: Tensor, rate: float, keep: float) -> None:
    """x = keep·x − rate·direction."""
    backend_for(x).descend(x, direction, float(rate), float(keep))


def adam(
    x: Tensor,
    estimate: Tensor,
    gradient: Tensor,
    second_moment: Tensor,
    rate: float,
    keep: float,
    beta: float,
    correction: float,
    epsilon: float,
) -> None:
    """m = β·m + (1−β)·(s·s), then x = keep·x − rate·(g / (√(m·correction) + ε)).

    g is the estimate and s the gradient, or zero below 2⁻⁴⁸. An m below 2⁻¹¹⁰ becomes zero.
    """
    scalars = map(float, (rate, keep, beta, correction, epsilon))
    backend_for(x).adam(x, estimate, gradient, second_moment, *scalars)


def blend(target: Tensor, gradient_pieces: Gradient, eta: float) -> None:
    """target = (1−η)·target + η·gradient, or zero where that is below 2⁻¹¹⁰.

    The target has shape (d,) or (n, d), and the pieces follow one another along its last dimension.
    """
    backend = backend_for(target)
    spans = Residual(target, gradient=gradient_pieces).spans()
    for span, piece in zip(spans, gradient_pieces, strict=True):
        backend.blend(target[..., span.start : span.end], piece, float(eta))


def fade(vector: Tensor, share: float) -> None:
    """`blend` with a gradient of zero."""
    backend_for(vector).fade(vector, float(share))


def all_finite(pieces: Sequence[Tensor]) -> bool:
    return not len(pieces) or backend_for(pieces[0]).all_finite(pieces)


def norms(pieces: Sequence[Tensor]) -> list[float]:
    """Each one's Euclidean norm, to a few digits. It is not finite if any entry is not."""
    return backend_for(pieces[0]).norms(pieces)


def squared_distance(target: Tensor, estimate: Tensor | None) -> float:
    """‖target − estimate‖², summed in float64. All CPUs agree on it, at any thread count."""
    return backend_for(target).squared_distance(target, estimate)


def norm(vector: Tensor) -> float:
    return math.sqrt(squared_distance(vector, None))
