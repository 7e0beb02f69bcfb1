"""Algorithm 2's quadratics. Each may be nonconvex, but their mean is λ-strongly convex."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ef21.common.settings.job import Job
from ef21.lab.problems.synthetic import Floats, Synthetic


class Quadratic(Synthetic):
    """f_i = ½·xᵀQ_i·x − xᵀb_i, with Q_i = (μ_i/4)·T + shift·I and T = tridiag(−1, 2, −1).

    b_i = (μ_i/4)·(ν_i − 1, 0, …). The noise is one normal number, added to all coordinates.
    """

    default_noise = 0.001

    def __init__(self, job: Job) -> None:
        task = job.task
        start = torch.zeros(task.dimension)
        start[0] = math.sqrt(task.dimension)
        super().__init__(job, start)
        # Round numbers seed the noise from 1 on, which leaves 0 for the problem itself.
        normals = np.random.default_rng((0, job.seed)).standard_normal((job.workers, 2))
        scales = (1 + task.dissimilarity * normals[:, 0]) / 4
        self.scales = scales.astype(np.float32)
        self.offsets = (scales * (task.dissimilarity * normals[:, 1] - 1)).astype(np.float32)
        # T's eigenvalues are 2 − 2·cos(πk/(d+1)), for k = 1 to d.
        spread = 2 * math.cos(math.pi / (task.dimension + 1))
        least = min(scales.mean() * (2 - spread), scales.mean() * (2 + spread))
        self.shift = np.float32(task.convexity - least)

    def draw(self, random: np.random.Generator, workers: int) -> Floats:
        return random.standard_normal((workers, 1), np.float32)

    def derive(self, x: Floats, noise: Floats, workers: slice, out: Floats) -> None:
        np.multiply(self.scales[workers, None], _second_difference(x), out=out)
        out += self.shift * x
        out[:, 0] -= self.offsets[workers]
        out += noise

    def values(self, x: NDArray[np.float64], workers: slice) -> NDArray[np.float64]:
        curved = self.scales[workers] * (x * _second_difference(x)).sum(-1)
        curved += self.shift * np.square(x).sum(-1)
        return np.asarray(curved / 2 - self.offsets[workers] * x[..., 0])


def _second_difference(x: NDArray[Any]) -> NDArray[Any]:
    """T·x, along the last dimension."""
    product: NDArray[Any] = 2 * x
    product[..., 1:] -= x[..., :-1]
    product[..., :-1] -= x[..., 1:]
    return product
