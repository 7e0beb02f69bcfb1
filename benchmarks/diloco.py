"""DiLoCo (Douillard et al., arXiv:2311.08105): local steps, then Nesterov's step on their mean.

The pseudo-gradients travel in fp16.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import torch
from torch import Tensor

from benchmarks.contestants import Contestant
from benchmarks.courses.base import Course, Site, flatten


class Inner:
    """One site under the user's optimizer, whose state lasts from round to round."""

    def __init__(self, course: Course, contestant: Contestant, site: Site) -> None:
        self.weights = flatten(site.model)
        self._site, self._batches = site, course.batches(site)
        self._optimizer = course.optimizer(site.model, contestant.step_size)
        self._scheduler = course.scheduler(self._optimizer, contestant.steps)

    def train(self, shared: Tensor, steps: int) -> Tensor:
        """Start from the shared weights, and return the pseudo-gradient."""
        self.weights.copy_(shared)
        for batch in islice(self._batches, steps):
            self._optimizer.zero_grad()
            self._site.loss(*batch).backward()
            self._optimizer.step()
            self._scheduler.step()
        return (shared - self.weights).half()


class Outer:
    def __init__(self, contestant: Contestant, weights: Tensor) -> None:
        self.weights = weights.clone()
        rate, momentum = contestant.outer_rate, contestant.outer_momentum
        self._optimizer = torch.optim.SGD([self.weights], rate, momentum, nesterov=momentum > 0)

    def step(self, pseudo_gradient: Tensor) -> None:
        self.weights.grad = pseudo_gradient.float()
        self._optimizer.step()


def rounds(contestant: Contestant) -> Iterator[tuple[int, int]]:
    """The steps done before and after each round."""
    count = contestant.rounds
    return pairwise(contestant.steps * number // count for number in range(count + 1))


def mean(vectors: Sequence[Tensor]) -> Tensor:
    """Summed in float32 and in order, so that the emulation has the bits of the race."""
    return (sum(vector.float() for vector in vectors) / len(vectors)).to(vectors[0].dtype)
