"""The paper's thought experiments, which compress only the noise around the exact gradient."""

from torch import Tensor

from ef21.common.compressors.base import Residual
from ef21.common.methods.base import Channel, Method, Observation
from ef21.common.payload import Payload


class Ef21SgdmIdeal(Method):
    """Equation 6: g_i = ∇f_i + C(η·(s − ∇f_i))."""

    cumulative = False
    needs_exact_gradient = True
    simulator_only = True

    def update(self, observation: Observation, channel: Channel) -> None:
        assert observation.gradient is not None
        assert observation.exact_gradient is not None
        vector = self._zeros()
        self.accumulate(vector, observation.exact_gradient)
        channel.send_whole(vector)
        self.accumulate(vector.neg_(), observation.gradient)
        channel.send(Residual(vector.mul_(observation.eta) if self.uses_eta else vector))

    def rebase(self, shared_estimate: Tensor, discarded: Payload) -> None:
        """Nothing outlives a round."""


class Ef21SgdIdeal(Ef21SgdmIdeal):
    """Equation 5aa: g_i = ∇f_i + C(s − ∇f_i)."""

    uses_eta = False
