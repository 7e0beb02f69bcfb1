"""The parameters for which Theorem 3 proves that EF21-SGDM converges."""

import math
from dataclasses import dataclass

from ef21.common.errors import InputError


@dataclass(frozen=True)
class Parameters:
    step_size: float
    eta: float
    init_batch: int


def safe_step_size(
    *, contraction: float, eta: float, smoothness: float, worker_smoothness: float | None = None
) -> float:
    """γ = min(α / (20·L̃), η / (7·L)).

    α is K/d for Top-K. L̃ is the root mean square of the workers' L_i, and defaults to L.
    """
    worker_smoothness = smoothness if worker_smoothness is None else worker_smoothness
    _require_positive(contraction=contraction, eta=eta, most=1)
    _require_positive(smoothness=smoothness, worker_smoothness=worker_smoothness)
    return min(contraction / (20 * worker_smoothness), eta / (7 * smoothness))


def parameters(
    *,
    contraction: float,
    smoothness: float,
    gap: float,
    noise: float,
    workers: int,
    rounds: int,
    worker_smoothness: float | None = None,
) -> Parameters:
    """The choice that gives the theorem's rate, for the gap δ = f(x⁰) − f* and the noise σ.

    With r = L·δ/σ², B_init = ⌈1/r⌉ and
    η = min(1, (r·α²/T)^¼, (r·α/T)^⅓, (r·n/T)^½, α·√(r·B_init)).
    """
    _require_positive(contraction=contraction, most=1)
    _require_positive(smoothness=smoothness, gap=gap, workers=workers, rounds=rounds)
    eta, init_batch = 1.0, 1
    if noise:
        _require_positive(noise=noise)
        ratio = smoothness * gap / noise**2
        init_batch = math.ceil(1 / ratio)
        eta = min(
            1.0,
            (ratio * contraction**2 / rounds) ** (1 / 4),
            (ratio * contraction / rounds) ** (1 / 3),
            (ratio * workers / rounds) ** (1 / 2),
            contraction * math.sqrt(ratio * init_batch),
        )
    step_size = safe_step_size(
        contraction=contraction, eta=eta, smoothness=smoothness, worker_smoothness=worker_smoothness
    )
    return Parameters(step_size, eta, init_batch)


def _require_positive(most: float = 1e50, **numbers: float) -> None:
    for name, number in numbers.items():
        if not 1e-50 <= number <= most:
            raise InputError(f"{name} must be above 0 and at most {most:g}, not {number:g}")
