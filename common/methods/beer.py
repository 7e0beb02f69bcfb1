"""BEER (Zhao et al., 2022): gradient tracking with compressed gossip, on the complete graph."""

from collections.abc import Callable

from torch import Tensor

from ef21.common.compressors.base import Residual
from ef21.common.layout import Layout
from ef21.common.methods.base import Channel, Method, Observation
from ef21.common.payload import Payload


class Beer(Method):
    """Each worker has its own x_i, and takes its gradient s there. With ρ = K/d:

    v_i += ρ·(mean(g) − g_i) + s − s_old        g_i += C(v_i − g_i)
    x_i += ρ·(mean(h) − h_i) − γ·v_i            h_i += C(x_i − h_i)

    The means run over the simulator's batch of workers. x_i and h_i are measured from x⁰.
    """

    cumulative = False
    carries_step = True
    uses_eta = False
    simulator_only = True

    def __init__(self, layout: Layout, zeros: Callable[[], Tensor]) -> None:
        super().__init__(layout, zeros)
        self.displacement = self.vector("displacement")
        self.displacement_estimate = self.vector("displacement_estimate")
        self.tracker = self.vector("tracker")
        self.tracker_estimate = self.vector("tracker_estimate")
        self.last_gradient = self.vector("last_gradient")
        self._mixing = 0.0

    def update(self, observation: Observation, channel: Channel) -> None:
        assert observation.gradient is not None
        self.tracker.sub_(self.last_gradient)
        self.accumulate(self.last_gradient.zero_(), observation.gradient)
        self._gossip(self.tracker.add_(self.last_gradient), self.tracker_estimate, channel)
        self.displacement.sub_(self.tracker, alpha=observation.step_size)
        self._gossip(self.displacement, self.displacement_estimate, channel)

    def _gossip(self, vector: Tensor, estimate: Tensor, channel: Channel) -> None:
        vector.add_(estimate.mean(0) - estimate, alpha=self._mixing)
        kept = channel.send(Residual(vector, estimate))
        # Estimates are zero until something is sent, so ρ is known by the time it matters.
        self._mixing = max(self._mixing, min(1.0, kept / self.layout.size))

    def rebase(self, shared_estimate: Tensor, discarded: Payload) -> None:
        """There is no master, and so there are no epochs."""
