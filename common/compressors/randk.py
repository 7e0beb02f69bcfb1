"""Rand-K: K entries drawn uniformly and not rescaled, which is contractive with α = K/d."""

import torch

from ef21.common import kernels
from ef21.common.compressors import toolkit
from ef21.common.compressors.base import Residual, Setup
from ef21.common.compressors.budget import parse_count, shared_out
from ef21.common.compressors.randomized import Randomized
from ef21.common.payload import Payload


class RandK(Randomized):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.count = parse_count(setup.argument, setup.layout.size)

    def compress(self, residual: Residual) -> Payload:
        toolkit.update_momentum(residual)
        target, estimate = residual.target, residual.estimate
        if not kernels.all_finite([target]):
            toolkit.diverged()
        k = min(shared_out(self.count, self.share), len(target))
        indices = self.generator().choice(len(target), k, replace=False, shuffle=False)
        places = torch.from_numpy(indices).to(target.device)
        values = target[places] if estimate is None else target[places] - estimate[places]
        return toolkit.sparse_payload(indices, values, self.value_bits)
