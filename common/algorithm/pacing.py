"""What the sites' likeness allows of local steps, and the pace that is fastest on their links.

With Δ_i the displacement of a round, the likeness is ‖Σ w_i·Δ_i‖² / Σ ‖w_i·Δ_i‖². It is above 1
where the sites go the same way, 1 where only noise moves them, and below 1 where they undo each
other's steps. docs/explanation/local-steps.md has the measurements behind the constants.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ef21.common.limits import MAX_AUTO_STEPS

LOCAL_BITS = 0.75, 1.1
"""What the compressor `auto` spends on each weight in a round, up and down."""
FIRST_AUTO_STEPS = 8
"""Safe on any data, and long enough to measure."""

_UNLIKE, _ALIKE = 0.7, 0.9
_BAD_NEWS, _GOOD_NEWS = 0.3, 0.08
"""The weight of one round in the running likeness. Even unlike sites agree for a while at first."""
_LEAST_ETA, _ETA_POWER = 0.15, 1.3
_SGD_HEADROOM = 1.2
_MOST_UNLIKE_STEPS = 16
_MOST_LAG = 0.75
"""Of a round, which leaves the link some time to spare."""
_LADDER = sorted({base << shift for base in (1, 3) for shift in range(16)})


class Pace(NamedTuple):
    steps: int = 1
    """H, the steps of one round."""
    lag: int = 0
    """The steps that a worker takes between sending its update and applying the broadcast."""

    def boundary(self, done: int, end: int | None) -> int:
        """The step that ends the round after `done`. It takes in a last one within its lag."""
        usual = done + self.steps
        return end if end is not None and end <= usual + self.lag else usual


class Timing(NamedTuple):
    """In seconds."""

    step: float
    overhead: float
    """What a round costs a worker's own processor, which no lag can hide."""
    exchange: float
    """From an update's leaving to its broadcast's arrival, if no other worker is late."""


def update_likeness(
    before: float | None, weights: Sequence[float], sketches: Sequence[NDArray[np.float32]]
) -> float:
    """Take in a round's sketches of the displacements."""
    parts = np.array(weights)[:, None] * np.array(sketches)
    energy = np.square(parts).sum()
    if not energy:
        return 1.0 if before is None else before
    measured = float(np.square(parts.sum(0)).sum() / energy)
    if before is None:
        return measured
    return before + (_BAD_NEWS if measured < before else _GOOD_NEWS) * (measured - before)


def trust(likeness: float) -> float:
    """κ, the share of its unsent steps that a site keeps in its own weights, from 0 to 1.

    On like data the other sites have taken much the same steps. On unlike data they have not.
    """
    return min(max((likeness - _UNLIKE) / (_ALIKE - _UNLIKE), 0.0), 1.0)


def outer_eta(likeness: float, weights: Sequence[float], steps: int) -> float:
    """1 − μ. The momentum gives the mean displacement back the length that averaging took from it.

    So a lone worker, and a round of one step, get none, and move as their own optimizer would.
    """
    shrinkage = math.sqrt(likeness * sum(w * w for w in weights)) / sum(weights)
    return 1 - (1 - min(max(math.pow(shrinkage, _ETA_POWER), _LEAST_ETA), 1.0)) * (1 - 1 / steps)


def sgd_share(eta: float) -> float:
    """The share of its rate at which SGD runs under an outer momentum that multiplies it by 1 / η.

    A rate that suits the pooled batch may diverge on one site's. An optimizer such as Adam needs no
    such cut, since a noisier or more biased gradient already shortens the useful part of its step.
    """
    return min(_SGD_HEADROOM * eta, 1.0)


def at_fixed_steps(steps: int, likeness: float) -> Pace:
    return Pace(steps, round(trust(likeness) * (steps // 4)))


def most_steps(likeness: float) -> float:
    """Longer rounds on unlike data may never reach the loss that shorter ones do."""
    return _MOST_UNLIKE_STEPS * math.pow(MAX_AUTO_STEPS / _MOST_UNLIKE_STEPS, trust(likeness))


def fastest(timing: Timing, likeness: float) -> Pace:
    """The pace that would reach a given loss soonest."""
    most = most_steps(likeness)
    covering = math.ceil(timing.exchange / max(timing.step, 1e-9))
    paces = (
        Pace(steps, lag)
        for steps in sorted({*_LADDER, math.ceil(covering / _MOST_LAG)})
        if 0 < steps <= most
        for lag in (0, min(covering, int(_MOST_LAG * steps)))
    )
    return min(paces, key=lambda pace: cost(timing, pace, likeness))


def cost(timing: Timing, pace: Pace, likeness: float) -> float:
    """The seconds that it takes to get as far as one step would with a round after it."""
    return seconds_per_step(timing, pace) * extra_steps(pace, likeness)


def seconds_per_step(timing: Timing, pace: Pace) -> float:
    waiting = max(timing.exchange - pace.lag * timing.step, 0.0)
    return timing.step + (timing.overhead + waiting) / pace.steps


def extra_steps(pace: Pace, likeness: float) -> float:
    """Roughly how many times more steps a loss takes than with a round every step."""
    unlike = 1 - trust(likeness)
    staleness = pace.steps + (0.3 + 2.7 * unlike) * pace.lag
    scale = 1 + 3 * unlike
    return math.pow((staleness + scale - 1) / scale, 0.12 + 0.43 * unlike)
