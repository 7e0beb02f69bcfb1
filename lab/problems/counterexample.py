"""Theorem 1's problem, on which EF21-SGD with Top-1 leaves the optimum for any n."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from ef21.common.settings.job import Job
from ef21.lab.problems.synthetic import Floats, Synthetic

_NOISES: Floats = (math.sqrt(0.3) * np.array([[2, 0], [0, 1], [-2, -1]])).astype(np.float32)
"""They sum to zero, but their Top-1 parts do not."""


class Counterexample(Synthetic):
    """f_i = ½‖x‖² in R², from x⁰ = (0, −0.01)."""

    default_noise = 1.0

    def __init__(self, job: Job) -> None:
        super().__init__(job, torch.tensor([0.0, -0.01]))

    def draw(self, random: np.random.Generator, workers: int) -> Floats:
        return _NOISES.take(random.integers(len(_NOISES), size=workers), axis=0)

    def derive(self, x: Floats, noise: Floats, workers: slice, out: Floats) -> None:
        # By columns, since NumPy is slow to broadcast over rows of two.
        out[:, 0] = noise[:, 0] + x[..., 0]
        out[:, 1] = noise[:, -1] + x[..., 1]

    def values(self, x: NDArray[np.float64], workers: slice) -> NDArray[np.float64]:
        return np.full(len(self.samples), 0.5 * np.square(x).sum(-1))[workers]
