"""The master's decisions on a round of local steps: the step that x takes, and the next pace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ef21.common.algorithm import pacing
from ef21.common.algorithm.pacing import Pace
from ef21.common.algorithm.replica import Step, as_sent
from ef21.common.settings.job import MethodSettings


@dataclass(frozen=True)
class Course:
    """All that the master knows of the sites. Broadcasts carry it, so a crash loses none."""

    pace: Pace
    likeness: float | None = None
    eta: float = 1.0
    """1 − μ of the outer step."""

    @classmethod
    def first(cls, method: MethodSettings) -> Self:
        steps = pacing.FIRST_AUTO_STEPS if method.local_steps == "auto" else method.local_steps
        return cls(Pace(steps)).paced(method)

    @property
    def trust(self) -> float:
        return as_sent(pacing.trust(self.assumed_likeness))

    @property
    def sgd_share(self) -> float:
        return as_sent(pacing.sgd_share(self.eta))

    @property
    def assumed_likeness(self) -> float:
        return 1.0 if self.likeness is None else self.likeness

    def seeing(self, weights: Sequence[float], sketches: Sequence[NDArray[np.float32]]) -> Self:
        likeness = as_sent(pacing.update_likeness(self.likeness, weights, sketches))
        eta = as_sent(pacing.outer_eta(likeness, weights, self.pace.steps))
        return replace(self, likeness=likeness, eta=eta)

    def paced(self, method: MethodSettings) -> Self:
        """With as many steps as before, and the lag that the job or else the likeness gives."""
        pace = pacing.at_fixed_steps(self.pace.steps, self.assumed_likeness)
        return replace(self, pace=pace if method.lag is None else pace._replace(lag=method.lag))

    def step(self, groups: int) -> Step:
        """m += b, x −= b + μ·m, m *= μ: Nesterov's step, with a momentum that fades by 1 − μ."""
        return Step((1.0,) * groups, (1.0,) * groups, eta=self.eta, fade=self.eta)
