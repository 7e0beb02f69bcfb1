"""A course is a model, its sites' data, the user's optimizer and a score to reach."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import ClassVar, Protocol

from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ef21.common.algorithm import schedules
from ef21.common.settings.job import StepSettings


class Site(Protocol):
    model: nn.Module

    def batch(self, done: int, size: int, /) -> tuple[Tensor, Tensor]: ...

    def loss(self, inputs: Tensor, labels: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Course(ABC):
    data: tuple[Path, ...]
    seed: int

    name: ClassVar[str]
    workers: ClassVar[int]
    batch: ClassVar[int]
    schedule: ClassVar[StepSettings]
    links: ClassVar[tuple[str, ...]]
    field: ClassVar[tuple[str, ...]]
    """Who races unless others are named."""
    gain_per_doubling: ClassVar[float]
    """Roughly what twice the steps add to the score. Its sign says which way is better."""
    lengthening: ClassVar[float]
    """By how much a schedule that fell short grows."""
    scored_percents: ClassVar[range] = range(100, 101)
    """The points of the schedule at which the shared model is scored."""

    @abstractmethod
    def site(self, index: int) -> Site:
        """With a new model. All sites start from the same weights."""

    @abstractmethod
    def optimizer(self, model: nn.Module, rate: float) -> Optimizer: ...

    @abstractmethod
    def score(self, weights: Tensor) -> float:
        """Of the model with this vector of parameters, on all sites' held-out data."""

    def starting_weights(self) -> Path | None:
        """The published file that the model starts from, if there is one."""
        return None

    def sites(self) -> list[Site]:
        return [self.site(index) for index in range(self.workers)]

    def batches(self, site: Site) -> Iterator[tuple[Tensor, Tensor]]:
        return (site.batch(done, self.batch) for done in count())

    def step_factor(self, done: int, steps: int) -> float:
        return schedules.step_factor(self.schedule, done, steps)

    def scheduler(self, optimizer: Optimizer, steps: int) -> LambdaLR:
        return LambdaLR(optimizer, lambda done: self.step_factor(done, steps))

    def shortfall(self, score: float, target: float) -> float:
        """Roughly how often the steps must double. At or below zero, the target is met."""
        return (target - score) / self.gain_per_doubling


def weights_of(model: nn.Module) -> Tensor:
    return parameters_to_vector(model.parameters()).detach()


def flatten(model: nn.Module) -> Tensor:
    """Make the parameters views of one vector, and return it."""
    vector_to_parameters(weights := weights_of(model), model.parameters())
    return weights
