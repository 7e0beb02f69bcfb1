"""The job's own step rule, as the optimizer that a site runs alone between rounds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ef21.common import kernels
from ef21.common.algorithm.replica import Change, Replica
from ef21.common.layout import Gradient, Layout
from ef21.common.payload import Dense, Values
from ef21.common.settings.job import StepSettings


class LocalRule:
    """A replica of one, whose estimate is the site's own momentum, and whose x is its y."""

    def __init__(self, layout: Layout, settings: StepSettings, weights: Tensor) -> None:
        self._replica = Replica(layout, settings, weights)
        self.state = {key: v for key, v in self._replica.vectors().items() if key != "x"}
        # The site's own count, since its moments may be younger than the run.
        self._steps = self.state["steps"] = torch.zeros((), dtype=torch.int64, device="cpu")

    def step(
        self,
        gradient: Gradient,
        sizes: list[float],
        decays: list[float],
        eta: float,
        idle: Sequence[int] = (),
    ) -> None:
        replica, change = self._replica, Change()
        if replica.settings.recovers_gradient:
            # Such a rule reads the momentum before and after, so it must make the change itself.
            momentum = replica.estimate.clone()
            kernels.blend(momentum, gradient, eta)
            numbers = momentum.sub_(replica.estimate).numpy(force=True)
            change = Change(((1.0, (Dense(0, Values(numbers)),)),))
        else:
            kernels.blend(replica.estimate, gradient, eta)
        step = replica.plan(change, int(self._steps.add_(1)), sizes, decays, eta)
        step.idle = idle
        replica.advance(change, step)
