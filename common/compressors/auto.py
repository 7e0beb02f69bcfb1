"""The default: a compressor for each tensor, chosen from the model's shapes alone."""

import math
from dataclasses import replace

from ef21.common.compressors.base import Residual, Setup
from ef21.common.compressors.lowrank import Factorizer, matrix_shape, useful_rank
from ef21.common.compressors.topk import TopK
from ef21.common.layout import Layout, Slot
from ef21.common.payload import Part, Payload

_BASE_RANK = 4
_ADAPTIVE_RANK = 16
"""An Adam-like step gives weak directions as much weight as strong ones, so it needs more."""
_BASE_WIDTH = 256
"""Beyond this many rows and columns, the rank grows with the square root of the shorter side."""
_SMALL = 1024
"""A tensor of at most this many entries goes dense."""
_LARGE_VECTOR = 1 << 16
_DENSITY = "2%"


def _is_sparsified(slot: Slot, *, linear: bool) -> bool:
    if linear:
        return slot.size > _SMALL
    return slot.size > _LARGE_VECTOR and not useful_rank(slot)


def _rank(slot: Slot, *, adaptive_step: bool) -> int:
    """0 stands for dense."""
    if slot.size <= _SMALL:
        return 0
    growth = math.sqrt(max(min(matrix_shape(slot)) / _BASE_WIDTH, 1))
    rank = round((_ADAPTIVE_RANK if adaptive_step else _BASE_RANK) * growth)
    return min(rank, useful_rank(slot))


class Auto(Factorizer):
    """Low rank for a network's matrices, Top-K for a linear model's, and small tensors dense."""

    def __init__(self, setup: Setup) -> None:
        setup.refuse_argument()
        slots = setup.layout.slots
        shapes = [matrix_shape(slot) for slot in slots if min(matrix_shape(slot)) > 1]
        linear = len(shapes) <= 1
        ranks: dict[int, int] = {}
        self._sparsifiers: dict[int, TopK] = {}
        bits = setup.value_bits or self.default_value_bits
        for index, slot in enumerate(slots):
            if _is_sparsified(slot, linear=linear):
                alone = Setup(Layout.of_shapes([slot.shape]), _DENSITY, bits)
                self._sparsifiers[index] = TopK(alone)
            else:
                ranks[index] = _rank(slot, adaptive_step=setup.adaptive_step)
        super().__init__(setup, ranks)

    def compress(self, residual: Residual) -> Payload:
        parts: list[Part] = []
        for index, sparsifier in self._sparsifiers.items():
            slot = self.layout.slots[index]
            sparsifier.share = self.share
            alone = Residual(
                residual.target[slot.offset : slot.end],
                None if residual.estimate is None else residual.estimate[slot.offset : slot.end],
                None if residual.gradient is None else [residual.gradient[index]],
                residual.eta,
            )
            parts += [replace(part, offset=slot.offset) for part in sparsifier.compress(alone)]
        return (*parts, *super().compress(residual))
