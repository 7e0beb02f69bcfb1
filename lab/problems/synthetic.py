"""Problems given by formulas, whose noise depends on the seed, the round and the worker alone."""

from abc import abstractmethod
from typing import ClassVar, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ef21.common.layout import Layout, Slot
from ef21.common.settings.job import Job
from ef21.lab.problems.base import Problem

Floats: TypeAlias = NDArray[np.float32]


class Synthetic(Problem):
    """s = ∇f_i(x) + ξ_i. Every formula gives a worker the same bits alone as in a batch."""

    default_noise: ClassVar[float]

    def __init__(self, job: Job, start: Tensor) -> None:
        self.layout = Layout((Slot("x", (len(start),), 0),))
        self.start = start
        self.samples = [1] * job.workers
        self._seed = job.seed
        self._deviation = self.default_noise if job.task.noise is None else job.task.noise

    @abstractmethod
    def draw(self, random: np.random.Generator, workers: int) -> Floats:
        """One row of noise for each worker, at σ = B = 1. Fewer workers get a prefix of it."""

    @abstractmethod
    def derive(self, x: Floats, noise: Floats, workers: slice, out: Floats) -> None:
        """out = ∇f_i(x) + noise, for each of `workers`."""

    @abstractmethod
    def values(self, x: NDArray[np.float64], workers: slice) -> NDArray[np.float64]:
        """f_i(x), for each of `workers`."""

    def noise(self, done: int, batch: int, workers: int) -> Floats:
        random = np.random.default_rng((done + 1, self._seed))
        return self.draw(random, workers) * np.float32(self._deviation / batch**0.5)

    def gradients(self, x: Tensor, done: int, batch: int, out: Tensor) -> None:
        self.derive(x.numpy(), self.noise(done, batch, len(out)), slice(len(out)), out.numpy())

    def exact_gradients(self, x: Tensor, out: Tensor) -> NDArray[np.float64]:
        workers = slice(len(out))
        self.derive(x.numpy(), np.zeros((1, 1), np.float32), workers, out.numpy())
        return self.values(x.double().numpy(), workers)


class Point(nn.Module):
    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.x = nn.Parameter(start.clone())


class SyntheticTask:
    """One worker's function, for the same training loop as a `Task`. A batch is its noise."""

    def __init__(self, problem: Synthetic, index: int) -> None:
        self.model = Point(problem.start)
        self._problem = problem
        self._worker = slice(index, index + 1)

    def batch(self, round: int, size: int) -> tuple[Tensor, Tensor]:  # noqa: A002
        noise = self._problem.noise(round, size, self._worker.stop)[self._worker]
        return torch.from_numpy(noise), torch.zeros(size)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """A number with the value f_i(x) and the gradient s."""
        x = self.model.x
        gradient = np.empty((1, len(x)), np.float32)
        self._problem.derive(x.detach().numpy(), inputs.numpy(), self._worker, gradient)
        return (x - x.detach()) @ torch.from_numpy(gradient[0]) + self._value()

    def evaluate(self, final: bool) -> list[tuple[str, float, int]]:
        return [("loss", self._value(), 1)]

    def _value(self) -> float:
        return float(self._problem.values(self.model.x.detach().double().numpy(), self._worker)[0])
