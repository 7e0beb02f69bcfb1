"""A compressor and a method of your own. Any command loads them with --plugin:

ef21 simulate --plugin examples/plugin.py --set method.uplink=layer-topk:0.01
ef21 run --plugin examples/plugin.py --set method.name=ef21-sgdm-clipped
"""

import math
from dataclasses import replace

from ef21 import InputError
from ef21.common import compressors, methods
from ef21.common.compressors import Compressor, Residual, Setup
from ef21.common.methods import Observation
from ef21.common.methods.ef21 import Ef21Sgdm
from ef21.common.payload import Payload


@compressors.register("layer-topk")
class LayerTopK(Compressor):
    """Keeps the same fraction of each tensor, where Top-K lets the tensors compete."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.fraction = setup.number("the fraction to keep")
        if self.fraction > 1:
            raise InputError("the fraction to keep cannot be above 1")

    def compress(self, residual: Residual) -> Payload:
        difference = compressors.evaluate(residual)
        payload: Payload = ()
        for slot, piece in zip(self.layout.slots, self.layout.split(difference), strict=True):
            kept = piece.abs().topk(math.ceil(self.fraction * slot.size)).indices
            payload += compressors.sparse_payload(kept, piece[kept], self.value_bits, slot.offset)
        return payload


@methods.register("ef21-sgdm-clipped")
class Clipped(Ef21Sgdm):
    """EF21-SGDM on gradients whose entries are clipped to ±0.1."""

    def residual(self, observation: Observation) -> Residual:
        if observation.gradient is not None:
            clipped = [piece.clamp(-0.1, 0.1) for piece in observation.gradient]
            observation = replace(observation, gradient=clipped)
        return super().residual(observation)
