"""Classic error feedback: a worker keeps the error e, all that it has not sent yet."""

import math
from collections.abc import Callable

from torch import Tensor

from ef21.common import kernels
from ef21.common.compressors.base import Residual
from ef21.common.layout import Layout
from ef21.common.methods.base import Channel, Method, Observation
from ef21.common.payload import Payload


class ErrorFeedback(Method):
    """p = e + s; send c = C(p); e = p − c."""

    cumulative = False
    uses_eta = False

    def __init__(self, layout: Layout, zeros: Callable[[], Tensor]) -> None:
        super().__init__(layout, zeros)
        self.error = self.vector("error")

    def unshared(self) -> dict[str, Tensor]:
        return self.state

    def update(self, observation: Observation, channel: Channel) -> None:
        if observation.gradient is not None:
            weight = observation.step_size if self.carries_step else 1.0
            self.accumulate(self.error, observation.gradient, weight)
        self.drain(channel)

    def drain(self, channel: Channel) -> None:
        channel.send(Residual(self.error))

    def rebase(self, shared_estimate: Tensor, discarded: Payload) -> None:
        kernels.add(self.error, discarded, 1.0)


class Ef14Sgd(ErrorFeedback):
    """Equations 64 and 65: p = e + γ·s, and x −= mean(c)."""

    carries_step = True


class Neolithic(ErrorFeedback):
    """Footnote 16: R = ⌈d/K⌉ messages a round, each compressing what the others left of p."""

    def drain(self, channel: Channel) -> None:
        size = self.layout.size
        sent = kept = channel.send(Residual(self.error))
        for _ in range(1, math.ceil(size / kept) if kept else 0):
            # Narrow values can round part of the first message to zero, which understates K.
            if sent >= 2 * size or not (count := channel.send(Residual(self.error))):
                break
            sent += count


class Sgd(ErrorFeedback):
    """With C the identity, e holds only a discarded message or the rounding of narrow values."""

    compresses = False


class Ef21Local(ErrorFeedback):
    """Local steps. An `Excursion` adds their displacement to e, so there is no gradient."""

    cumulative = True
    uses_eta = True
